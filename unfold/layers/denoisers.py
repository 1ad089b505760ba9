"""Scalar denoisers that several algorithms share."""

import torch
from torch import Tensor

from unfold.algebra import degrees, energy
from unfold.layers.m_step import Shrinkage
from unfold.priors import Posterior, Prior


def soft_threshold(r: Tensor, threshold: Tensor) -> Shrinkage:
    """Shrink each coordinate's magnitude, taken over the snapshots, by `threshold`."""
    gain = torch.relu(1 - threshold * (energy(r) + 1e-30).rsqrt())
    return Shrinkage(gain, gain + (gain > 0) * (1 - gain) / degrees(r))


def scaled_posterior(prior: Prior, r: Tensor, r_var: Tensor, scale: Tensor | None, shift: Tensor | float) -> Posterior:
    """The posterior when x is `scale` times a draw from the prior, as it is once columns are normalised."""
    if scale is None:
        return prior.denoise(r, r_var, shift)
    x, x_var, active = prior.denoise(r / scale, r_var / scale**2, shift)
    return Posterior(x * scale, x_var * scale**2, active)
