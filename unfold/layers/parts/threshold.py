"""The soft threshold, for real or complex data and one or several snapshots."""

import torch
from torch import Tensor

from unfold.algebra import energy, reals_per_entry, total


def soft_threshold(r: Tensor, threshold: Tensor) -> Tensor:
    """Shrink each coordinate's magnitude, taken over the snapshots, by `threshold`."""
    if reals_per_entry(r) == 1:
        return r - r.clamp(-threshold, threshold)
    return r * torch.relu(1 - threshold * (energy(r) + 1e-30).rsqrt())


def soft_divergence(x: Tensor, threshold: Tensor) -> Tensor:
    """sum(dx/dr) of the soft threshold that gave x: 1 along a surviving coordinate, and its gain across it."""
    if reals_per_entry(x) == 1:
        return total(x.sign().abs_())
    size = (energy(x) + 1e-30).sqrt()
    return total((size > 1e-14) * (size + threshold / reals_per_entry(x)) / (size + threshold))
