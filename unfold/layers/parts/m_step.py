"""M-steps of sparse Bayesian learning: from the data to each coordinate's prior variance 1 / alpha."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from unfold.algebra import energy, reals_per_entry
from unfold.errors import require_choice
from unfold.formulas import power_law as formulas
from unfold.formulas.amp_sbl import PAPER_POWER
from unfold.formulas.power_law import PowerLawGains
from unfold.layers.slots import LearnedGains, Slot
from unfold.measurement import Measurement

HYPER = 1e-10  # a = b = c = d of the Gamma hyperpriors


def em_variance(expected_energy: Tensor, count: Tensor | int = 1) -> Tensor:
    """The inverse of a precision's Gamma posterior mean, given the expected energy of `count` samples."""
    return (expected_energy + 2 * HYPER) / (count + 2 * HYPER)


def em_prior_var(x: Tensor, x_var: Tensor) -> Tensor:
    """`em_variance` of |x|^2 + x_var, whose divisor 1 + 2e-10 is left out."""
    return energy(x) + x_var + 2 * HYPER


class Start:
    """The units in which an SBL solver starts from alpha = gamma = 1.

    "paper" takes the user's units, as printed. "data" first brings A and y to the scale of the paper's problem, so
    that scaling either only scales the answer. "columns" also gives the columns of A unit norm. "whitened"
    also rotates the problem, and starts from a noise variance 20 dB below the signal.
    """

    def __init__(self, name: str) -> None:
        require_choice("start", name, ("data", "columns", "whitened", "paper"))
        self.name = name
        self.noise_var = 0.01 if name == "whitened" else 1.0

    def __call__(self, measurement: Measurement) -> Measurement:
        if self.name == "whitened":
            return measurement.whitened()
        return measurement if self.name == "paper" else measurement.normalised(PAPER_POWER, self.name == "columns")


class Shrinkage(NamedTuple):
    """x = gain r. Both fields are (batch, 1, N)."""

    gain: Tensor
    slope: Tensor  # dx/dr, for the Onsager term


class PowerLaw(nn.Module):
    """A learned M-step that reads alpha off the current r = x + N(0, r_var), where EM lags an iteration behind.

    With D real numbers per coordinate and u = |r|^2 / r_var averaged over the snapshots,

        log m = log odds + (D - 1) odds_per_degree + D (noise_exponent - 0.3) (log r_var + 1)
                - D exponent log(1 + U / width)
        gain  = 1 / (1 + r_var alpha) = 1 / ((1 + m) (1 + floor r_var))

    U is u plus what the `structure` slots add. They leave out a coordinate's own u, so the slope has a closed form.
    With a `cut`, 1 / (1 + m) is lowered by so much and scaled back up, which makes most of x exactly 0.
    """

    def __init__(
        self, start: PowerLawGains | None = None, structure: tuple[nn.Module, ...] = (), cut: float = 0.0
    ) -> None:
        super().__init__()
        self.cut = cut
        self.gains = LearnedGains(start or PowerLawGains())
        self.structure = nn.ModuleList(structure)

    def forward(self, r: Tensor, r_var: Tensor, offset: Tensor | None = None) -> Shrinkage:
        law, r_energy = formulas.law_of(self.gains(offset), r_var, reals_per_entry(r)), energy(r)
        own, context = r_energy * law.scale, sum((slot(r_energy) * law.scale for slot in self.structure), 1)
        on, rise = formulas.switch(law, formulas.evidence(law, own, context), own, context)
        if self.cut:
            on, rise = formulas.thinned(on, rise, self.cut)
        return Shrinkage(*formulas.shrinkage(law, on, rise))


def is_plain(m_step: nn.Module) -> bool:
    """Whether the kernels know this M-step."""
    return type(m_step) is PowerLaw and not m_step.structure


class Neighbours(Slot):
    """A learned, positive sum of the energy next to each coordinate, on a 1-D or 2-D grid that wraps around or not."""

    bound_to = "grid"
    off_centre: Tensor

    def __init__(self, grid: tuple[int, ...], wraps: bool, radius: int = 1) -> None:
        super().__init__()
        self.grid, self.radius, self.mode = grid, radius, "circular" if wraps else "replicate"
        offsets = torch.meshgrid(*[torch.arange(-radius, radius + 1)] * len(grid), indexing="ij")
        distance = torch.stack(offsets).abs().amax(0)
        self.register_buffer("off_centre", distance > 0, persistent=False)
        self.log_weight = nn.Parameter(-1.5 * distance)

    def forward(self, r_energy: Tensor) -> Tensor:
        padded = nn.functional.pad(r_energy.unflatten(-1, self.grid), [self.radius] * 2 * len(self.grid), self.mode)
        kernel = (self.log_weight.exp() * self.off_centre).to(r_energy.dtype)
        convolve = nn.functional.conv1d if len(self.grid) == 1 else nn.functional.conv2d
        return convolve(padded, kernel[None, None]).flatten(2)


class Profile(Slot):
    """A learned power of the examples' mean energy at each coordinate."""

    bound_to = "grid"
    profile: Tensor

    def __init__(self, N: int) -> None:
        super().__init__()
        self.register_buffer("profile", torch.ones(N))
        self.log_weight = nn.Parameter(torch.tensor(1.0))
        self.log_power = nn.Parameter(torch.tensor(0.0))

    def fit(self, mean_energy: Callable[[], Tensor]) -> None:
        self.profile.copy_((mean_energy() / mean_energy().mean()).clamp_min(1e-12))

    def forward(self, r_energy: Tensor) -> Tensor:
        return self.log_weight.exp() * self.profile ** self.log_power.exp()
