"""Matrix ensembles. Each generated matrix has ||A||_F^2 = N."""

import math

import torch
from torch import Tensor

from unfold.errors import require_choice
from unfold.operators.dictionaries import steering
from unfold.settings.config import ProblemConfig

ENSEMBLES = ("gaussian", "qpsk", "steering")


def gaussian(shape: tuple[int, ...], dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    return torch.randn(shape, dtype=dtype, generator=generator, device=generator.device)


def with_condition_number(A: Tensor, kappa: float) -> Tensor:
    """A's singular vectors, with singular values log-spaced from 1 to 1 / kappa."""
    U, values, V_adjoint = torch.linalg.svd(A, full_matrices=False)
    return U * torch.logspace(0, -math.log10(kappa), values.shape[-1], dtype=values.dtype, device=A.device) @ V_adjoint


def draw_matrices(config: ProblemConfig, count: int, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """(count, M, N)."""
    require_choice("problem.matrix", config.matrix, ENSEMBLES)
    M, N, device = config.m, config.n, generator.device
    A = gaussian((count, M, N), dtype, generator)
    if config.matrix == "qpsk":
        A = torch.complex(A.real.sign(), A.imag.sign())
    elif config.matrix == "steering":
        A = steering(M, N).to(device, dtype).expand(count, M, N)
    if config.kappa is not None:
        A = with_condition_number(A, config.kappa)
    if config.power_profile != 1:  # amplitudes that fall geometrically to this share, on the columns in random order
        places = torch.rand(count, 1, N, generator=generator, device=device).argsort(-1)
        A = A * config.power_profile ** (places / max(N - 1, 1))
    return A * (math.sqrt(N) / torch.linalg.vector_norm(A, dim=(1, 2), keepdim=True))


def with_error(A: Tensor, mismatch: float, generator: torch.Generator) -> Tensor:
    """A plus a Gaussian error of relative RMS size `mismatch`."""
    entry = torch.linalg.vector_norm(A, dim=(-2, -1), keepdim=True) / math.sqrt(A.shape[-2] * A.shape[-1])
    return A + mismatch * entry * gaussian(tuple(A.shape), A.dtype, generator)
