"""AMP-SBL and its unfolded forms (Thomas, Mundlamuri, Murthy and Kountouris, Algorithm 1)."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from unfold.algebra import product, squared_norm, total
from unfold.formulas import Scalar
from unfold.formulas.amp_sbl import PAPER_POWER, measured_var
from unfold.layers.base import Fused, Layer
from unfold.layers.parts.m_step import PowerLaw, Shrinkage, Start, em_prior_var, em_variance, is_plain
from unfold.layers.slots import Adjoint, Gains, LearnedGains
from unfold.measurement import Measurement
from unfold.operators.base import Operator

MOST_GRAM_ROWS = 2048  # the rows of a larger B A come from memory no sooner than a dense product is done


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
        M, N = measurement.operator.M, measurement.operator.N
        r_var = measured_var(self.gains().r_var, squared_norm(r - state.x), N)
        return Update(self.m_step(r / PAPER_POWER**0.5, r_var / PAPER_POWER), r_var, squared_norm(residual) / M)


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

    def multiplications_after(self, last: Layer | None, state: AmpSblState | None, M: int, N: int) -> Tensor | int:
        if not self.runs_by_gram([last or self, self], N):
            return self.multiplications(M, N)
        return M * N if state is None else N * state.x[:, 0].count_nonzero() / len(state.x)

    def fused(self, layers: Sequence[Layer], A: Operator) -> Fused | None:
        if not all(map(_has_kernel, layers)):
            return None
        from unfold.layers.fused.lamp_sbl import FusedLampSbl

        return FusedLampSbl(layers, A, self.runs_by_gram(layers, A.N))

    def runs_by_gram(self, layers: Sequence[Any], N: int) -> bool:
        """Whether all these layers have exact zeros, A itself and this one's B, so that only rows of B A are needed."""
        if N > MOST_GRAM_ROWS or not all(_has_kernel(layer) and layer.update.m_step.cut for layer in layers):
            return False
        return all(type(layer.A) is type(layer.B) is nn.Identity and layer.B_start is self.B_start for layer in layers)


def _has_kernel(layer: Any) -> bool:
    learned = type(layer) is AmpSbl and type(layer.update) is PowerLawUpdate and is_plain(layer.update.m_step)
    return learned and layer.start.name == "columns"
