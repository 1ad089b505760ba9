"""Matrix products by oneDNN, which ships with torch. Torch's default, MKL, runs at half speed on AMD processors."""

from typing import Any

import torch
from torch import Tensor

AVAILABLE = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
SMALLEST_PRODUCT = 2**22  # multiplications; oneDNN spends 0.3 ms on planning each new shape

# An operator of our own, because torch.compile takes oneDNN's only with constant weights.
_library = torch.library.Library("unfold", "FRAGMENT")
_library.define("product(Tensor A, Tensor x) -> Tensor")
_library.impl("product", lambda A, x: torch.ops.mkldnn._linear_pointwise(x, A, None, "none", [], ""), "CPU")
_library.impl("product", lambda A, x: x.new_empty(*x.shape[:-1], A.shape[0]), "Meta")


def suits(A: Tensor, x: Tensor) -> bool:
    """Large products in single precision on the CPU, unless a program is exported, or compiled with its gradients."""
    if not (AVAILABLE and x.is_cpu and x.dtype == A.dtype and x.dtype in (torch.float32, torch.complex64)):
        return False
    if torch.compiler.is_exporting() or (torch.compiler.is_compiling() and _tracked(A, x)):
        return False
    vectors = x.numel() // x.shape[-1]
    return vectors >= (256 if x.is_complex() else 16) and vectors * A.numel() >= SMALLEST_PRODUCT


def product(A: Tensor, x: Tensor) -> Tensor:
    """A x for A (M, N) and x (..., N)."""
    if not x.is_complex():
        # With more axes the result would be a view, which autograd lets nobody change in place.
        rows = (_Product.apply if _tracked(A, x) else _Product.forward)(A, x.flatten(0, -2))
        return rows.unflatten(0, x.shape[:-1])
    # Re(a x) and Im(a x) are real inner products of x with conj(a) and i conj(a).
    A, x = (torch.view_as_real(z.resolve_conj()).flatten(-2) for z in (torch.stack([A.conj(), 1j * A.conj()], 1), x))
    return torch.view_as_complex(product(A.flatten(0, 1), x).unflatten(-1, (-1, 2)))


def _tracked(A: Tensor, x: Tensor) -> bool:
    return torch.is_grad_enabled() and (x.requires_grad or A.requires_grad)


class _Product(torch.autograd.Function):
    """The real product with rows x, whose derivatives are products too."""

    generate_vmap_rule = True

    @staticmethod
    def forward(A: Tensor, x: Tensor) -> Tensor:
        # On a matrix with gaps, such as a block of columns, oneDNN is a thousand times slower.
        return torch.ops.unfold.product(A if A.mT.is_contiguous() else A.contiguous(), x)

    @staticmethod
    def setup_context(context: Any, inputs: tuple, _: Tensor) -> None:
        context.save_for_backward(*inputs)
        context.save_for_forward(*inputs)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (A, x), (for_A, for_x) = context.saved_tensors, context.needs_input_grad
        of_A = product(x.mT, gradient.mT) if for_A else None
        return of_A, product(A.mT, gradient) if for_x else None

    @staticmethod
    def jvp(context: Any, dA: Tensor, dx: Tensor) -> Tensor:
        A, x = context.saved_tensors
        return product(dA, x) + product(A, dx)
