"""The linear stage of VAMP on a rotated measurement, where one variance for all coordinates makes it diagonal."""

import torch
from torch import Tensor

from unfold.algebra import energy, total, weighted_sums
from unfold.formulas.vamp_sbl import lmmse_scalars, misfit
from unfold.operators.base import Operator, once


def lmmse(p: Tensor, p_var: Tensor, noise_var: Tensor, residual: Tensor, Phi: Operator) -> tuple[Tensor, Tensor]:
    """The unbiased LMMSE estimate r = x + N(0, r_var) under the prior N(p, p_var), from the residual y - Phi p.

    With squared singular values lam, of which R are not 0, and d = 1 / (lam + noise_var / p_var):

        r     = p + N / sum(lam d) Phi^H (d residual)
        r_var = p_var (N / sum(lam d) - 1) = (p_var (N - R) + noise_var sum(d)) / sum(lam d)

    The last form does not cancel when the noise is tiny.
    """
    d = 1 / (Phi.row_energy() + noise_var / p_var)
    _, passed, spread = weighted_sums(_row_sums(Phi), d).split(1, -1)
    lift, r_var = lmmse_scalars(p_var, noise_var, passed, spread, Phi.N, Phi.rank())
    return p + Phi.H(lift * d * residual), r_var


def misfits(p_var: Tensor, noise_var: Tensor, residual: Tensor, Phi: Operator) -> tuple[Tensor, Tensor]:
    """The factors by which the residual asks `noise_var` and `p_var` to grow. Both are 1 at the evidence's maximum."""
    precision = 1 / (noise_var + p_var * Phi.row_energy())
    seen, expected = (weighted_sums(_row_sums(Phi), each) for each in (energy(precision * residual), precision))
    noise_misfit, prior_misfit, _ = misfit(seen, expected).split(1, -1)
    return noise_misfit, prior_misfit


@once
def _row_sums(Phi: Operator) -> Tensor:
    """Weights (1 or batch, 3, M) that sum over the measurements, the energy and the rank."""
    squares = Phi.row_energy()
    return torch.cat([Phi.row_weight().expand_as(squares), squares, (squares > 0).to(squares.dtype)], 1)


@once
def constant_features(Phi: Operator, D: int, noise_known: bool) -> Tensor:
    """What a controller knows of the problem, each of order 1."""
    rank = Phi.rank()
    features = [
        (rank / Phi.N).log(),
        (total(Phi.row_energy().sqrt()) ** 2 / (rank * Phi.N)).log(),  # 0 for a flat spectrum
        (rank / 100).log().clamp(-3, 1) / 2,
        torch.full_like(rank, 2 - 2 * D**-0.5),
        torch.full_like(rank, float(noise_known)),
    ]
    return torch.cat(features, -1)
