"""The learnable parts that plug into layers. Each leaves the layer as it was until it is trained."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, Literal, TypeVar

import torch
from torch import Tensor, nn

from unfold.algebra import abs2, or_one, product, total
from unfold.formulas.gains import controlled, gain_from
from unfold.operators.base import Matrix, Operator

Values = TypeVar("Values", bound=tuple)


class Slot(nn.Module):
    """A learned part that says what general code must know of it."""

    bound_to: Literal["matrix", "grid"] | None = None  # whether it serves only one matrix, or one layout of x
    is_matrix = False  # `tied_matrices` shares it between layers
    at_matrix_rate = False  # it trains at `matrix_lr`, not at `lr`
    only_layerwise = False  # it stays frozen in a joint stage that follows layer-wise ones

    def fit(self, mean_energy: Callable[[], Tensor]) -> None:
        """Before training, take what it needs from the examples. `mean_energy()` is their E|x_n|^2."""


def slots_of(network: nn.Module) -> list[Slot]:
    return [module for module in network.modules() if isinstance(module, Slot)]


class Gains(Slot, Generic[Values]):
    """A layer's scalars, held at the classical values given as a named tuple."""

    def __init__(self, start: Values) -> None:
        super().__init__()
        self.start = start

    def forward(self, offset: Tensor | None = None) -> Values:
        return self.start


class LearnedGains(Gains[Values]):
    """Learned scalars."""

    values: Tensor
    steadied = False  # see `steadied_gradients`

    def __init__(self, start: Values) -> None:
        super().__init__(start)
        self.start_from(start._asdict())  # type: ignore[attr-defined]

    def start_from(self, starts: dict[str, float]) -> None:
        """Learn these gains, in this order and from these values, as a checkpoint gives them. Any others stay fixed."""
        self.starts = {name: float(value) for name, value in starts.items()}
        self.start = self.start._replace(**self.starts)  # type: ignore[attr-defined]
        self.register_buffer("values", torch.tensor([*self.starts.values()], dtype=torch.float32), persistent=False)
        self.theta = nn.Parameter(torch.zeros(len(starts)))

    def forward(self, offset: Tensor | None = None) -> Values:
        """`offset` (batch, 1, gains), from a `Controller`, gives each vector its own values."""
        theta = self.theta if offset is None else controlled(self.theta, offset)
        if self.steadied and offset is not None and theta.requires_grad:
            theta.register_hook(_clip_each_vector)
        values = gain_from(self.values, theta)
        if offset is not None:
            values = values.unsqueeze(0).transpose(0, -1).contiguous()
        return self.start._replace(**dict(zip(self.starts, values.unbind())))  # type: ignore[attr-defined]


@contextmanager
def steadied_gradients(network: nn.Module) -> Iterator[None]:
    """Gradients that a controller trains well on, in place of the true ones: see where `steadied` is read."""
    slots = [module for module in network.modules() if isinstance(module, LearnedGains)]
    for slot in slots:
        slot.steadied = True
    try:
        yield
    finally:
        for slot in slots:
            slot.steadied = False


def _clip_each_vector(gradient: Tensor) -> Tensor:
    """One vector on a chaotic path must not drown the gradients of its batch."""
    gradient = gradient.nan_to_num(0.0, 0.0, 0.0)
    return gradient * (10 / len(gradient) / gradient.norm(dim=-1, keepdim=True).clamp_min(10 / len(gradient)))


class Controller(nn.Module):
    """A small perceptron that adjusts a layer's gains to each vector, from a few features of its state."""

    def __init__(self, features: int, hidden: int, outputs: int) -> None:
        super().__init__()
        start = torch.randn(hidden, features, generator=torch.Generator().manual_seed(0))
        self.inner_weight = nn.Parameter(start / math.sqrt(features))
        self.inner_bias = nn.Parameter(torch.zeros(hidden))
        self.outer_weight = nn.Parameter(torch.zeros(outputs, hidden))

    def forward(self, features: tuple[Tensor, ...] | list[Tensor]) -> Tensor:
        inputs = torch.cat(features, -1)
        inner, bias, outer = self.weights(inputs.dtype)
        return nn.functional.linear(nn.functional.linear(inputs, inner, bias).tanh(), outer)

    def weights(self, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        inner, bias, outer = (p.to(dtype) for p in (self.inner_weight, self.inner_bias, self.outer_weight))
        return inner, bias, outer * (8 / len(bias))


def _is_large(M: int, N: int) -> bool:
    """Whether multiplying it by an M x M matrix costs more than taking 256 vectors through both."""
    return M * N > 256 * (M + N)


class Unformed(Operator):
    """A matrix whose product is cheaper than its entries, so that they are formed only on demand."""

    def __init__(self, like: Operator, apply: Callable[[Tensor], Tensor], form: Callable[[], Tensor]) -> None:
        super().__init__(like.M, like.N, like.dtype, like.device)
        self.apply, self.form, self.shared = apply, form, like.shared

    def __call__(self, x: Tensor) -> Tensor:
        return self.apply(x)

    @property
    def H(self) -> Operator:
        return Matrix(self.dense()).H

    def to(self, where: torch.dtype | torch.device) -> Operator:
        return Matrix(self.dense()).to(where)

    def dense(self) -> Tensor:
        return self.form()


class Delta(Slot):
    """A learned matrix: its start plus a delta, in multiples of `unit`, the size of a typical entry.

    While a large one is frozen, its start keeps the sum.
    """

    bound_to, is_matrix, at_matrix_rate = "matrix", True, True

    def __init__(self, rows: int, columns: int, is_complex: bool, unit: float) -> None:
        super().__init__()
        self.unit = unit
        # Stored as real numbers: `module.double()` and `.to(dtype)` mishandle complex parameters.
        self.delta = nn.Parameter(torch.zeros((rows, columns, 2) if is_complex else (rows, columns)))

    def forward(self, start: Operator) -> Operator:
        delta = torch.view_as_complex(self.delta) if self.delta.dim() == 3 else self.delta

        def form() -> Tensor:
            return torch.add(start.dense(), delta[None], alpha=self.unit)

        if isinstance(start, Unformed):
            return Unformed(start, lambda x: start(x) + self.unit * product(delta[None].to(x.dtype), x), form)
        if torch.compiler.is_compiling() or not _is_large(*delta.shape):
            return Matrix(form())
        if delta.requires_grad or start.dense().requires_grad:
            start.forget("delta", self)
            return Matrix(form())
        return start.kept("delta", [self], lambda _: Matrix(form()))


class Adjoint(nn.Module):
    """The matched filter B = A^H."""

    def forward(self, A: Operator) -> Operator:
        return A.H


class Ridge(Slot):
    """B = A^H (A A^H + ridge ||A||_F^2 / M I)^-1 with its rows scaled so that diag(B A) = 1. The ridge is learned.

    Early layers want a small ridge, which cancels interference, and late ones a large one, which passes less noise.
    While it is frozen, A keeps its B. While it trains, a large B is applied through the factors of the SVD.
    """

    is_matrix = True
    only_layerwise = True  # which saves a product per layer

    def __init__(self, ridge: float) -> None:
        super().__init__()
        self.log_ridge = nn.Parameter(torch.tensor(math.log(ridge)))

    def forward(self, A: Operator) -> Operator:
        if self.log_ridge.requires_grad or A.dense().requires_grad:
            A.forget("ridge", self)
            return self._factored(A) if A.shared and _is_large(A.M, A.N) else self._compute(A)
        if torch.compiler.is_compiling():  # whoever compiles has called this just before
            return A.last_kept("ridge", self) or self._compute(A)
        return A.kept("ridge", [self], self._compute)

    def _compute(self, A: Operator) -> Operator:
        return Matrix(self._factored(A).dense())

    def _factored(self, A: Operator) -> Operator:
        U, Phi = A.rotation(False)
        squares, V = Phi.row_energy()[..., : U.N], Phi.H.dense()[..., : U.N]
        inverse = 1 / (squares + self.log_ridge.exp() * total(squares) / A.M)
        diagonal = or_one(product(abs2(V), inverse))
        return Unformed(
            A.H, lambda v: product(V, inverse * U.H(v)) / diagonal, lambda: (V * inverse / diagonal.mT) @ U.H.dense()
        )
