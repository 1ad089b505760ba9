"""The linear stage of VAMP on a rotated measurement, where one variance for all coordinates makes it diagonal."""

import torch
from torch import Tensor

from unfold.algebra import energy, weighted_sums
from unfold.operators.base import Operator, once


def lmmse(p: Tensor, p_var: Tensor, noise_var: Tensor, residual: Tensor, Phi: Operator) -> tuple[Tensor, Tensor]:
    """The unbiased LMMSE estimate r = x + N(0, r_var) under the prior N(p, p_var), from the residual y - Phi p.

    With squared singular values lam, of which R are not 0, and d = 1 / (lam + noise_var / p_var):

        r     = p + N / sum(lam d) Phi^H (d residual)
        r_var = p_var (N / sum(lam d) - 1) = (p_var (N - R) + noise_var sum(d)) / sum(lam d)

    The last form does not cancel when the noise is tiny.
    """
    d = (Phi.row_energy() + noise_var / p_var).reciprocal_()
    _, passed, spread = weighted_sums(_row_sums(Phi), d).split(1, -1)
    passed = passed.clamp_min(1e-30)
    r = Phi.H((d * residual).mul_(Phi.N / passed)).add_(p)
    return r, (p_var * (Phi.N - Phi.rank()) + noise_var * spread) / passed


def misfits(p_var: Tensor, noise_var: Tensor, residual: Tensor, Phi: Operator) -> tuple[Tensor, Tensor]:
    """The factors by which the residual asks `noise_var` and `p_var` to grow. Both are 1 at the evidence's maximum."""
    precision = torch.addcmul(noise_var, p_var, Phi.row_energy()).reciprocal_()
    seen = weighted_sums(_row_sums(Phi), energy(precision * residual))
    noise_misfit, prior_misfit, _ = (seen / weighted_sums(_row_sums(Phi), precision)).clamp(1e-6, 1e6).split(1, -1)
    return noise_misfit, prior_misfit


@once
def _row_sums(Phi: Operator) -> Tensor:
    """Weights (1 or batch, 3, M) that sum over the measurements, the energy and the rank."""
    squares = Phi.row_energy()
    return torch.cat([Phi.row_weight().expand_as(squares), squares, (squares > 0).to(squares.dtype)], 1)
