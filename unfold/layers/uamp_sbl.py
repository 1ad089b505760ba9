"""UAMP-SBL: SBL by AMP on the rotated problem, with a tuned Gamma shape (Luo, Guo and others, 2021)."""

from typing import NamedTuple

import torch
from torch import Tensor

from unfold.algebra import energy, mean, product, total
from unfold.layers.base import Layer
from unfold.layers.parts.m_step import Start
from unfold.measurement import Measurement


class UampState(NamedTuple):
    x: Tensor
    mean_x_var: Tensor
    s: Tensor  # the scaled residual
    prior_precision: Tensor
    noise_var: Tensor
    shape: Tensor


class UampSbl(Layer):
    """One iteration. The shape's rule takes natural logarithms; with base 10 it loses up to 7 dB."""

    tolerance = 1e-8

    def __init__(self, start: str = "data") -> None:
        super().__init__()
        self.start = Start(start)

    def prepare(self, measurement: Measurement) -> Measurement:
        return self.start(measurement).rotated(trust_null_space=True)

    def init(self, measurement: Measurement) -> UampState:
        one, ones = measurement.full(1.0), measurement.full(1.0, measurement.operator.N)
        return UampState(measurement.zeros(), one, torch.zeros_like(measurement.y), ones, one, 1e-3 * one)

    def forward(self, state: UampState, measurement: Measurement) -> UampState:
        Phi, noise_var = measurement.operator, state.noise_var
        p_var = state.mean_x_var * Phi.row_energy()
        gap = torch.addcmul(measurement.residual(state.x), p_var, state.s)  # y - p
        share = noise_var / (p_var + noise_var)
        noise_var = total(Phi.row_weight() * share * (share * energy(gap) + p_var)) / Phi.measurements() + 1e-15
        if measurement.noise_var is not None:  # only a floor: a small noise variance from the start slows it
            noise_var = torch.maximum(noise_var, measurement.known_noise_var())

        s_precision = 1 / (p_var + noise_var)
        s = s_precision * gap
        r_var = Phi.N / product(Phi.row_energy(), s_precision)
        gain = 1 / (1 + r_var * state.prior_precision)
        x = gain * (state.x + Phi.H(r_var * s))
        mean_x_var = r_var * mean(gain) + 1e-18

        prior_precision = (2 * state.shape + 1) / (energy(x) + mean_x_var)
        shape = 0.5 * (mean(prior_precision).log() - mean(prior_precision.log())).clamp_min(1e-30).sqrt()
        return UampState(x, mean_x_var, s, prior_precision, noise_var, shape)

    def variances(self, state: UampState, measurement: Measurement) -> tuple[Tensor, Tensor]:
        return state.mean_x_var, state.noise_var
