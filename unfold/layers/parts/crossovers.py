"""Crossovers from the denoiser back to the linear stage. Equation numbers follow Sippel and Fischer."""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor, nn

from unfold.algebra import energy, epsilon
from unfold.errors import require_choice
from unfold.formulas import Scalar
from unfold.kernels.sequential import LEAST_RATIO, NEGATIVE_WEIGHT, REACH, TABLE_RANGE, TABLE_SIZE, VAR_FLOOR, Sites
from unfold.priors import Posterior, Prior


class SiteGains(NamedTuple):
    noise: Scalar = 1.0
    temperature: Scalar = 1.0  # on r_var
    bias: Scalar = 0.0  # on the log-odds of a non-zero
    push: Scalar = 1.0  # on the step of the site's mean away from r
    var: Scalar = 1.0
    spread: Scalar = 1.0  # see each rule
    keep_mean: Scalar = 0.0  # damping
    var_step: Scalar = 1.0  # geometric damping, which keeps the variance positive
    count: Scalar = 0.0
    count_slack: Scalar = 0.5


class Crossover(nn.Module):
    """New sites from a posterior and the r = x + N(0, r_var) that it came from. Subclasses give the rule."""

    floors_x_var = True
    needs_double = False  # whether non-zeros keep the prior's variance, so that the linear stage needs double precision

    def __init__(self, prior: Prior, complex_data: bool) -> None:
        super().__init__()
        self.prior = prior

    def forward(self, posterior: Posterior, r: Tensor, r_var: Tensor, old: Sites, gains: SiteGains) -> Sites:
        x_var = posterior.var.clamp_min(VAR_FLOOR * self.prior.active_power) if self.floors_x_var else posterior.var
        new = self.rule(posterior.mean, x_var, r, r_var, old, gains)
        mean = new.mean + gains.keep_mean * (old.mean - new.mean)
        return Sites(mean, old.var * (new.var / old.var) ** gains.var_step)

    def rule(self, x: Tensor, x_var: Tensor, r: Tensor, r_var: Tensor, old: Sites, gains: SiteGains) -> Sites:
        raise NotImplementedError


class KeepCrossover(Crossover):
    """Expectation propagation's (9). A site whose precision would not be positive keeps its old value."""

    def rule(self, x: Tensor, x_var: Tensor, r: Tensor, r_var: Tensor, old: Sites, gains: SiteGains) -> Sites:
        gap = r_var - x_var
        ratio = x_var / torch.maximum(gap, math.sqrt(epsilon(gap)) * r_var)
        mean, var = x + gains.push * ratio * (x - r), gains.var * ratio * r_var
        return Sites(torch.where(gap > 0, mean, old.mean), torch.where(gap > 0, var, old.var))


class AbsCrossover(Crossover):
    """(9) with the magnitude of the precision, rounded off near 0 over a width that `spread` scales."""

    def rule(self, x: Tensor, x_var: Tensor, r: Tensor, r_var: Tensor, old: Sites, gains: SiteGains) -> Sites:
        share = x_var / r_var
        ratio = share * torch.rsqrt((1 - share) ** 2 + (0.02 * gains.spread) ** 2)
        return Sites(x + gains.push * ratio * (x - r), gains.var * ratio * r_var)


class VampireCrossover(Crossover):
    """VAMPire's (13) and (14), rearranged so that nothing is divided by the MMSE:

        d = mmse(r_var) / (r_var - mmse(r_var)) (x - r)        mean = x + d        var = x_var + spread |d|^2

    The factor comes from a table over log r_var, made for one snapshot.
    """

    table: Tensor

    def __init__(self, prior: Prior, complex_data: bool) -> None:
        super().__init__(prior, complex_data)
        with torch.device("cpu"):
            self.register_buffer("table", log_factor_table(prior, complex_data), persistent=False)

    def factor(self, r_var: Tensor) -> Tensor:
        low, high = TABLE_RANGE
        place = (torch.log(r_var / self.prior.active_power) - low) * ((TABLE_SIZE - 1) / (high - low))
        place = place.nan_to_num().clamp(0, TABLE_SIZE - 1)
        knot = place.long().clamp_max(TABLE_SIZE - 2)
        table = self.table.to(place.dtype)
        return torch.lerp(table[knot], table[knot + 1], place - knot).exp()

    def rule(self, x: Tensor, x_var: Tensor, r: Tensor, r_var: Tensor, old: Sites, gains: SiteGains) -> Sites:
        push = gains.push * self.factor(r_var) * (x - r)
        return Sites(x + push, gains.var * x_var + gains.spread * energy(push))


class BoundedCrossover(VampireCrossover):
    """(9) for a prior with Gaussian parts, with the site's variance held where wrong entries do not lock in.

    There VAMPire gives a non-zero the variance r_var, and so counts y again in every iteration. Here its averaged
    factor only bounds the trust in a zero, so that r_var shrinks no faster than the errors do. A negative precision
    marks an entry in doubt, whose site becomes wide. The mean follows the variance, so that the linear stage still
    reproduces the denoiser's x, and both stay within what the prior's strongest component allows.
    """

    floors_x_var = False  # that would pass for doubt where r_var is as small: the site's variance has the floor
    needs_double = True

    def rule(self, x: Tensor, x_var: Tensor, r: Tensor, r_var: Tensor, old: Sites, gains: SiteGains) -> Sites:
        floor, ceiling = VAR_FLOOR * self.prior.active_power, self.prior.largest_power
        gap = 1 - x_var / r_var
        gap = torch.maximum(torch.maximum(gap, -NEGATIVE_WEIGHT * gains.spread * gap), x_var / ceiling)
        var = torch.maximum(x_var / gap, LEAST_RATIO * self.factor(r_var) * r_var).clamp(floor, ceiling)
        push = var / r_var * (x - r)
        kept = (energy(push) / (REACH**2 * ceiling + energy(x))).clamp_min(1).rsqrt()  # 0 is always within reach
        return Sites(x + gains.push * kept * push, gains.var * kept * var)


@lru_cache(maxsize=32)
def log_factor_table(prior: Prior, complex_data: bool) -> Tensor:
    """log(mmse / (r_var - mmse)) over `TABLE_RANGE`: quadrature at a few knots, and a spline between them."""
    from scipy.interpolate import CubicSpline

    knots = torch.linspace(*TABLE_RANGE, 192, dtype=torch.float64)
    r_var = prior.active_power * knots.exp()
    share = (prior.mmse(r_var, complex_data) / r_var).clamp(1e-13, 1 - 1e-6)
    spline = CubicSpline(knots.numpy(), torch.logit(share).numpy())
    return torch.from_numpy(spline(torch.linspace(*TABLE_RANGE, TABLE_SIZE, dtype=torch.float64).numpy()))


CROSSOVERS: dict[str, type[Crossover]] = {
    "vampire": VampireCrossover,
    "keep": KeepCrossover,
    "abs": AbsCrossover,
    "bounded": BoundedCrossover,
}


def named_crossover(name: str, prior: Prior, complex_data: bool, printed: str = "vampire") -> Crossover:
    """By "auto", a discrete prior, which is the paper's setting, gets the `printed` rule and any other "bounded"."""
    require_choice("crossover", name, ("auto", *CROSSOVERS))
    if name == "auto":
        name = "bounded" if any(prior.variances) else printed
    return CROSSOVERS[name](prior, complex_data)
