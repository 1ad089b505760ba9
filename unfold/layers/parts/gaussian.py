"""The exact linear stage under a prior N(site_mean, diag(site_var)), in M x M form.

With C = noise_var I + A diag(site_var) A^H and e = y - A site_mean, everything follows from

    q_j = a_j^H C^-1 e        s_j = a_j^H C^-1 a_j

The posterior has mean site_mean_j + site_var_j q_j and variance site_var_j - site_var_j^2 s_j. Unlike the N x N form,
this never subtracts the inverses of two tiny variances, so it holds in single precision.
"""

import math

import torch
from torch import Tensor

from unfold.algebra import epsilon, in_double, mean, product, squared_length
from unfold.measurement import Measurement
from unfold.operators.base import Matrix, Operator, once

TALL = 2  # with more rows than this per column, a problem is worth shortening


def shortened(measurement: Measurement) -> Measurement:
    """The same problem with N + 1 rows if it is tall: Q^H y = R x + Q^H w, and a row of zeros for the rest of y.

    Unlike `Measurement.rotated`, this loses no column that is far weaker than the others.
    """
    M, N = measurement.operator.M, measurement.operator.N
    return measurement if rows(M, N) == M else measurement.in_basis(*_triangle(measurement.operator))


def rows(M: int, N: int) -> int:
    """Of a problem once `shortened`."""
    return N + 1 if M > TALL * N + 1 else M


@once
def _triangle(A: Operator) -> tuple[Operator, Operator]:
    Q, R = torch.linalg.qr(in_double(A.dense()))
    weight = torch.nn.functional.pad(A.row_weight()[..., : A.N], (0, 1), value=A.M - A.N)
    return Matrix(Q), Matrix(torch.nn.functional.pad(R, (0, 0, 0, 1)).to(A.dtype), A.unit, weight)


def covariance_factor(A: Tensor, site_var: Tensor, noise_var: Tensor) -> Tensor:
    """The Cholesky factor of C, (1 or batch, M, M). The noise is held above the rounding error of C.

    Where C still cannot be factored, the factor is NaN: what LAPACK leaves behind gives finite, wrong answers.
    """
    site_var, _ = torch.broadcast_tensors(site_var, noise_var)
    covariance = product(A.conj(), A * site_var)
    diagonal = covariance.diagonal(dim1=1, dim2=2)
    rounding = 4 * epsilon(site_var) * (diagonal.real + mean(diagonal.real)).detach()
    diagonal.add_(torch.maximum(noise_var.squeeze(1), rounding).clamp_min(1e-30))
    factor, failed = torch.linalg.cholesky_ex(covariance)
    return factor * torch.where(failed == 0, 1.0, math.nan).to(diagonal.real.dtype).view(-1, 1, 1)


def whiten(factor: Tensor, columns: Tensor) -> Tensor:
    """L^-1 columns, so that inner products of the results are taken under C^-1."""
    # Solved from the right, which suits LAPACK's layout: more than twice as fast.
    return torch.linalg.solve_triangular(factor.mT, columns.mT, upper=True, left=False).mT


def project(A: Tensor, site_var: Tensor, noise_var: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    """q (batch, snapshots, N) and s (batch, 1, N)."""
    factor = covariance_factor(A, site_var, noise_var)
    white = whiten(factor, A)
    return product(white.mH, whiten(factor, residual.mT).mT), squared_length(white, 1)


def cavity_var(error_var: Tensor, site_var: Tensor) -> Tensor:
    """The variance of r_j, from `error_var` = 1 / s_j, held above what the subtraction can resolve."""
    return torch.maximum(error_var - site_var, epsilon(site_var) * site_var)


def workspace(M: int, N: int) -> int:
    return 3 * M * N + 3 * M * M + 12 * N


def shortened_workspace(M: int, N: int) -> int:
    return workspace(rows(M, N), N) + 8 * (M - rows(M, N))


def multiplications(M: int, N: int) -> int:
    """Forming C, factoring it and whitening A, each with its symmetry used, and the products with vectors."""
    return M * M * N + M**3 // 6 + 3 * M * N
