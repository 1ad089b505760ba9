"""Crossovers from the denoiser back to the linear stage. `formulas.sites` has their equations."""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor, nn

from unfold.algebra import energy, epsilon
from unfold.errors import require_choice
from unfold.formulas import Scalar
from unfold.formulas import sites as formulas
from unfold.formulas.sites import ABS, BOUNDED, KEEP, TABLE_HIGH, TABLE_LOW, TABLE_SIZE, VAMPIRE
from unfold.kernels.sequential import Sites
from unfold.priors import Posterior, Prior

KINDS = {"vampire": VAMPIRE, "keep": KEEP, "abs": ABS, "bounded": BOUNDED}


class SiteGains(NamedTuple):
    noise: Scalar = 1.0
    temperature: Scalar = 1.0  # on r_var
    bias: Scalar = 0.0  # on the log-odds of a non-zero
    push: Scalar = 1.0  # on the step of the site's mean away from r
    var: Scalar = 1.0
    spread: Scalar = 1.0  # see each kind
    keep_mean: Scalar = 0.0  # damping
    var_step: Scalar = 1.0  # geometric damping, which keeps the variance positive
    count: Scalar = 0.0
    count_slack: Scalar = 0.5


class Crossover(nn.Module):
    """New sites from a posterior and the r = x + N(0, r_var) that it came from, by the rule of this name.

    By "auto", a discrete prior, which is the paper's setting, gets the `printed` rule and any other "bounded".
    """

    table: Tensor | None

    def __init__(self, name: str, prior: Prior, complex_data: bool, printed: str = "vampire") -> None:
        super().__init__()
        require_choice("crossover", name, ("auto", *KINDS))
        self.prior, self.kind = prior, KINDS.get(name, BOUNDED if any(prior.variances) else KINDS[printed])
        self.needs_double = self.kind == BOUNDED  # non-zeros keep the prior's variance, so the linear stage needs it
        with torch.device("cpu"):
            table = log_factor_table(prior, complex_data) if self.kind in (VAMPIRE, BOUNDED) else None
        self.register_buffer("table", table, persistent=False)

    def forward(self, posterior: Posterior, r: Tensor, r_var: Tensor, old: Sites, gains: SiteGains) -> Sites:
        x, powers = posterior.mean, (self.prior.active_power, self.prior.largest_power)
        seen = formulas.Denoised(posterior.var, r_var, energy(x), energy(x - r), self.factor(r_var))
        push, keep, var = formulas.crossover(self.kind, seen, old.var, gains, *powers, math.sqrt(epsilon(r_var)))
        return Sites(formulas.site_mean(x, r, old.mean, push, keep), var)

    def factor(self, r_var: Tensor) -> Tensor | None:
        """VAMPire's mmse / (r_var - mmse), from a table made for one snapshot."""
        if self.table is None:
            return None
        place = formulas.table_place(r_var / self.prior.active_power)
        knot, table = place.long().clamp_max(TABLE_SIZE - 2), self.table.to(place.dtype)
        return torch.lerp(table[knot], table[knot + 1], place - knot).exp()


@lru_cache(maxsize=32)
def log_factor_table(prior: Prior, complex_data: bool) -> Tensor:
    """log(mmse / (r_var - mmse)) over the table's range: quadrature at a few knots, and a spline between them."""
    from scipy.interpolate import CubicSpline

    knots = torch.linspace(TABLE_LOW, TABLE_HIGH, 192, dtype=torch.float64)
    r_var = prior.active_power * knots.exp()
    share = (prior.mmse(r_var, complex_data) / r_var).clamp(1e-13, 1 - 1e-6)
    spline = CubicSpline(knots.numpy(), torch.logit(share).numpy())
    return torch.from_numpy(spline(torch.linspace(TABLE_LOW, TABLE_HIGH, TABLE_SIZE, dtype=torch.float64).numpy()))
