"""The best linear estimate for independent coordinates of equal variance."""

from typing import NamedTuple

import torch
from torch import Tensor

from unfold.algebra import abs2, product, squared_norm, total
from unfold.layers.base import Layer
from unfold.measurement import Measurement
from unfold.priors import Prior


class LmmseState(NamedTuple):
    x: Tensor
    x_var: Tensor


class Lmmse(Layer):
    """x = mean + A^H (A A^H + noise_var / var I)^-1 (y - A mean). Without a `prior`, var follows from ||y||."""

    needs_noise_var = True
    max_iterations = 2

    def __init__(self, prior: Prior | None = None) -> None:
        super().__init__()
        self.prior = prior

    def prepare(self, measurement: Measurement) -> Measurement:
        return (measurement.normalised() if self.prior is None else measurement).rotated()

    def init(self, measurement: Measurement) -> LmmseState:
        return LmmseState(measurement.zeros(), measurement.full(1.0))

    def forward(self, state: LmmseState, measurement: Measurement) -> LmmseState:
        Phi, noise_var = measurement.operator, measurement.known_noise_var()
        if self.prior is None:
            var = ((squared_norm(measurement.y) - Phi.M * noise_var) / Phi.N).clamp_min(1e-6)
        else:
            var = torch.full_like(noise_var, self.prior.var)
        d = (Phi.row_energy() > 0) / (Phi.row_energy() + noise_var / var).clamp_min(1e-30)
        mean = 0 if self.prior is None else self.prior.mean or 0  # never a complex zero
        x = mean + Phi.H(d * (measurement.y - mean * total(Phi.dense()).mT))
        return LmmseState(x, var * (1 - product(abs2(Phi.H.dense()), d)).clamp_min(0))

    def variances(self, state: LmmseState, measurement: Measurement) -> tuple[Tensor, Tensor | None]:
        return state.x_var, measurement.noise_var
