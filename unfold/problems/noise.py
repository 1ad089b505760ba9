"""How y follows from A x."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from unfold.problems.matrices import gaussian
from unfold.settings.config import ProblemConfig


class GaussianNoise(NamedTuple):
    var: float

    def measured(self, clean: Tensor, generator: torch.Generator) -> Tensor:
        return torch.add(clean, gaussian(tuple(clean.shape), clean.dtype, generator), alpha=math.sqrt(self.var))


def noise_for(config: ProblemConfig, power: float) -> GaussianNoise:
    """`power` is the mean of |A x|^2 over the measurements."""
    return GaussianNoise(config.noise_var or 0.0 if config.snr_db is None else power * 10 ** (-config.snr_db / 10))
