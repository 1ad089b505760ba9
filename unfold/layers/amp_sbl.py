"""AMP-SBL and its unfolded forms (Thomas, Mundlamuri, Murthy and Kountouris, Algorithm 1)."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from unfold.algebra import product, squared_norm, total
from unfold.formulas import Scalar
from unfold.layers.base import Layer
from unfold.layers.parts.m_step import PAPER_POWER, PowerLaw, Shrinkage, Start, em_prior_var, em_variance
from unfold.layers.slots import Adjoint, Gains, LearnedGains
from unfold.measurement import Measurement


class AmpSblState(NamedTuple):
    x: Tensor
    x_var: Tensor
    noise_var: Tensor
    onsager: Tensor | None  # v sum(eta') / M of (11); None before the first iteration


class AmpSblGains(NamedTuple):
    step: Scalar = 1.0
    onsager: Scalar = 1.0


class Update(NamedTuple):
    shrinkage: Shrinkage
    r_var: Tensor  # the paper's c
    noise_var: Tensor


class EmUpdate(nn.Module):
    """The paper's variance recursion (message update 3) and its two hyperparameter updates."""

    def forward(self, r: Tensor, residual: Tensor, state: AmpSblState, measurement: Measurement) -> Update:
        operator = measurement.operator
        r_var = state.noise_var + total(state.x_var) / operator.M
        if state.onsager is None:
            prior_var, noise_var = torch.ones_like(state.x_var), state.noise_var
        else:
            prior_var = em_prior_var(state.x, state.x_var)
            noise_var = em_variance(squared_norm(residual) + product(operator.column_energy(), state.x_var), operator.M)
        if measurement.noise_var is not None:  # only a floor: held at the true value from the start, AMP-SBL diverges
            noise_var = torch.maximum(noise_var, measurement.known_noise_var())
        gain = prior_var / (prior_var + r_var)  # (15)
        return Update(Shrinkage(gain, gain), r_var, noise_var)


class ErrorGains(NamedTuple):
    r_var: Scalar = 1.0


class PowerLawUpdate(nn.Module):
    """Measures c from the size of the correction B v, and takes alpha from a learned M-step."""

    def __init__(self, m_step: PowerLaw) -> None:
        super().__init__()
        self.m_step = m_step
        self.gains = LearnedGains(ErrorGains())

    def forward(self, r: Tensor, residual: Tensor, state: AmpSblState, measurement: Measurement) -> Update:
        r_var = self.gains().r_var * squared_norm(r - state.x) / measurement.operator.N + 1e-14
        unit_power = PAPER_POWER**-0.5
        return Update(
            self.m_step(r * unit_power, r_var * unit_power**2), r_var, squared_norm(residual) / measurement.operator.M
        )


class AmpSbl(Layer):
    """One iteration of AMP-SBL.

        v = y - A_t x + v sum(eta') / M         (11)
        r = x + B_t v                           (13)
        x = r / (1 + c alpha)                   (15)

    With the default slots, A_t = A and B_t = A^H, and this is the classical solver. The paper ends a layer with the
    residual, so that A_t cannot reach that layer's output and never trains. Here the residual comes first.
    """

    def __init__(
        self,
        start: str = "data",
        A: nn.Module | None = None,
        B: nn.Module | None = None,
        B_start: nn.Module | None = None,
        update: nn.Module | None = None,
        gains: type[Gains] = Gains,
    ) -> None:
        super().__init__()
        self.start = Start(start)
        self.A, self.B, self.B_start = A or nn.Identity(), B or nn.Identity(), B_start or Adjoint()
        self.update = update or EmUpdate()
        self.gains = gains(AmpSblGains())

    def prepare(self, measurement: Measurement) -> Measurement:
        return self.start(measurement)

    def init(self, measurement: Measurement) -> AmpSblState:
        x_var = measurement.full(1.0) / (measurement.operator.column_energy() + 1)
        return AmpSblState(measurement.zeros(), x_var, measurement.full(1.0), None)

    def forward(self, state: AmpSblState, measurement: Measurement) -> AmpSblState:
        y, operator, gains = measurement.y, measurement.operator, self.gains()
        if state.onsager is None:
            residual = v = y
        else:
            residual = y - self.A(operator)(state.x)
            v = residual + gains.onsager * state.onsager
        r = state.x + self.B(self.B_start(operator))(gains.step * v)
        (gain, slope), r_var, noise_var = self.update(r, residual, state, measurement)
        return AmpSblState(gain * r, gain * r_var, noise_var, v * (total(slope) / operator.M))

    def variances(self, state: AmpSblState, measurement: Measurement) -> tuple[Tensor, Tensor]:
        return state.x_var, state.noise_var
