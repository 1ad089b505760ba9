"""One prior for every sparse signal: zero, or a draw from a mixture of Gaussians. A point mass has variance 0."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unfold.algebra import abs2, pooled
from unfold.errors import require


class Posterior(NamedTuple):
    mean: Tensor  # (batch, snapshots, N)
    var: Tensor  # (batch, 1, N)
    active: Tensor  # (batch, 1, N): the probability of a non-zero


@dataclass(frozen=True)
class Prior:
    """p(x) = (1 - activity) delta(x) + activity sum_k weights_k N(x; means_k, variances_k).

    The Gaussians are circular for complex data. Snapshots share the support, and are independent given it.
    """

    activity: float
    weights: tuple[float, ...]
    means: tuple[complex, ...]
    variances: tuple[float, ...]

    @property
    def components(self) -> list[tuple[float, complex, float]]:
        return list(zip(self.weights, self.means, self.variances))

    @property
    def is_complex(self) -> bool:
        return any(isinstance(mean, complex) for mean in self.means)

    @property
    def active_power(self) -> float:
        """E|x|^2 of a non-zero entry."""
        return sum(weight * (abs(mean) ** 2 + var) for weight, mean, var in self.components)

    @property
    def largest_power(self) -> float:
        """E|x|^2 of the strongest component."""
        return max(abs(mean) ** 2 + var for _, mean, var in self.components)

    @property
    def mean(self) -> complex:
        return self.activity * sum(weight * mean for weight, mean, _ in self.components)

    @property
    def var(self) -> float:
        return self.activity * self.active_power - abs(self.mean) ** 2

    @property
    def log_odds(self) -> float:
        return math.log(self.activity / max(1 - self.activity, 1e-300))

    def sample(
        self, shape: tuple[int, int, int], dtype: torch.dtype, generator: torch.Generator, count: int | None = None
    ) -> Tensor:
        """Draw x of `shape` (batch, snapshots, N), with exactly `count` non-zeros if given."""
        device = generator.device
        lots = torch.rand(shape[0], 1, shape[2], generator=generator, device=device)
        if count is None:
            support = lots < self.activity
        else:
            support = torch.zeros_like(lots).scatter_(-1, lots.topk(count).indices, 1.0)
        gaussian = torch.randn(shape, dtype=dtype, generator=generator, device=device)
        (edge, mean, var), *others = self.components
        values = mean + math.sqrt(var) * gaussian
        if others:
            lots = torch.rand(shape, generator=generator, device=device)
            for weight, mean, var in others:
                values, edge = torch.where(lots >= edge, mean + math.sqrt(var) * gaussian, values), edge + weight
        return values * support

    def denoise(self, r: Tensor, r_var: Tensor, log_odds_shift: Tensor | float = 0.0, scale: Any = 1.0) -> Posterior:
        """The posterior of x given r = x + N(0, r_var), where x is `scale` times a draw from the prior.

        The shift is added to the prior's log-odds of a non-zero.
        """
        half = 1.0 if r.is_complex() else 0.5
        # For each component: the log of its evidence over that of zero, and its posterior mean and variance.
        parts: list[Any] = []
        for weight, mean, var in self.components:
            log_ratio: Any = math.log(weight)
            part_var: Any = 0.0
            part_mean, total_var = scale * mean, r_var
            if var:
                total_var = r_var + var * scale**2
                gain, rest = var * scale**2 / total_var, r_var / total_var
                log_ratio = torch.addcmul(log_ratio + half * rest.log(), abs2(r), half * gain / r_var)
                part_mean, part_var = gain * r + rest * part_mean if mean else gain * r, gain * r_var
            if mean:
                overlap = (r * (scale * mean.conjugate())).real - scale**2 * abs(mean) ** 2 / 2
                log_ratio = log_ratio + overlap * (2 * half / total_var)
            parts.append((log_ratio, part_mean, part_var))

        log_ratio, active_mean, active_var = parts[0]
        for next_ratio, next_mean, next_var in parts[1:]:
            lead, step = next_ratio - log_ratio, next_mean - active_mean
            share, rest = torch.sigmoid(lead), torch.sigmoid(-lead)
            active_var = rest * active_var + share * (next_var + rest * _square(step))
            active_mean = rest * active_mean + share * next_mean
            log_ratio = torch.logaddexp(log_ratio, next_ratio)

        log_odds = torch.add(self.log_odds + log_odds_shift, pooled(log_ratio), alpha=r.shape[1])
        log_odds = log_odds.clamp(-40, 40)  # beyond this, only slow denormal numbers would change
        active, idle = torch.sigmoid(log_odds), torch.sigmoid(-log_odds)
        x = (active * active_mean).to(r.dtype).expand_as(r)
        return Posterior(x, active * pooled(idle * _square(active_mean) + active_var), active)

    def mmse(self, r_var: Tensor, complex_data: bool = False) -> Tensor:
        """The posterior variance averaged over r = x + N(0, r_var), for one snapshot and a 1-D tensor of variances.

        The trapezoidal rule in polar form, with radii dense near 0 where a narrow Gaussian hides in a wide one.
        """
        steps = torch.arange(0.5, 300 if complex_data else 600, dtype=torch.float64)
        steps = steps * math.asinh(12 / 1e-4) / len(steps)
        radius = 1e-4 * steps.sinh()
        density = steps.cosh() * (radius * torch.exp(-(radius**2)) if complex_data else torch.exp(-(radius**2) / 2))
        if not any(self.means):
            directions = torch.ones(1, dtype=torch.complex128 if complex_data else torch.float64)
        elif complex_data:
            directions = torch.exp(2j * math.pi * (torch.arange(24).double() + 0.5) / 24)
        else:
            directions = torch.tensor([-1.0, 1.0])
        nodes, weights = torch.outer(directions, radius).flatten(), density.repeat(len(directions))

        r_var = r_var.double().reshape(-1, 1, 1)
        sources = [(1 - self.activity, 0.0, 0.0), *((self.activity * w, m, v) for w, m, v in self.components)]
        parts = [share * self.denoise(m + (r_var + v).sqrt() * nodes, r_var).var for share, m, v in sources]
        return (torch.stack(parts).sum(0) @ weights / weights.sum()).flatten()


def _square(value: Tensor | complex) -> Tensor | float:
    return abs2(value) if isinstance(value, Tensor) else abs(value) ** 2


def gaussian_mixture(weights: Sequence[float], means: Sequence[complex], variances: Sequence[float]) -> Prior:
    """Any mixture of Gaussians. A component with mean 0 and variance 0 is the share of zeros."""
    require(len(weights) == len(means) == len(variances), "a prior needs as many weights as means and variances")
    numbers = [*weights, *variances]
    require(all(0 <= value < math.inf for value in numbers), "a prior's weights and variances must be 0 or more")
    require(all(abs(mean) < math.inf for mean in means), "a prior's means must be finite")
    require(abs(sum(weights) - 1) < 1e-6, f"a prior's weights must add up to 1, not {sum(weights):g}")
    active = [(w, complex(m), v) for w, m, v in zip(weights, means, variances) if w > 0 and (m != 0 or v > 0)]
    require(active, "a prior needs a non-zero component")
    activity = float(sum(weight for weight, _, _ in active))
    return Prior(
        min(activity, 1.0),
        tuple(float(weight) / activity for weight, _, _ in active),
        tuple(mean if mean.imag else mean.real for _, mean, _ in active),
        tuple(float(var) for _, _, var in active),
    )


def discrete(values: Sequence[complex], probabilities: Sequence[float]) -> Prior:
    """A finite alphabet, such as `discrete([0, 1], [0.9, 0.1])`."""
    return gaussian_mixture(probabilities, values, [0.0] * len(values))


def ternary(activity: float) -> Prior:
    """-1 or +1, each with probability `activity` / 2, and otherwise 0."""
    _require_activity(activity)
    return discrete([0, -1, 1], [1 - activity, activity / 2, activity / 2])


def bernoulli_gaussian(activity: float, variance: float = 1.0) -> Prior:
    """N(0, `variance`) with probability `activity`, and otherwise 0."""
    _require_activity(activity)
    return gaussian_mixture([1 - activity, activity], [0, 0], [0, variance])


def _require_activity(activity: float) -> None:
    require(0 < activity <= 1, f"activity is the share of non-zeros and must lie in (0, 1], not {activity}")
