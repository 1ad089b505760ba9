"""Approximate message passing (Donoho, Maleki and Montanari) and LAMP (Borgerding, Schniter and Rangan)."""

from typing import NamedTuple

from torch import Tensor, nn

from unfold.algebra import squared_norm, total
from unfold.formulas import Scalar
from unfold.layers.base import Layer
from unfold.layers.parts.threshold import soft_divergence, soft_threshold
from unfold.layers.slots import Adjoint, Gains
from unfold.measurement import Measurement
from unfold.priors import Prior

MINIMAX_THRESHOLD = 1.1402  # in standard deviations, for an activity of 0.1


class AmpState(NamedTuple):
    x: Tensor
    onsager: Tensor


class AmpGains(NamedTuple):
    step: Scalar = 1.0
    temperature: Scalar = 1.0
    bias: Scalar = 0.0
    output: Scalar = 1.0


class Amp(Layer):
    """v = y - A x + v sum(eta') / M, then x = eta(x + B v; ||v||^2 / M).

    eta is the soft threshold, or the posterior mean if there is a `prior`. LAMP learns B and the gains.
    """

    def __init__(
        self,
        prior: Prior | None = None,
        B: nn.Module | None = None,
        B_start: nn.Module | None = None,
        gains: type[Gains] = Gains,
    ) -> None:
        super().__init__()
        self.prior, self.B, self.B_start = prior, B or nn.Identity(), B_start or Adjoint()
        self.gains = gains(AmpGains())

    def prepare(self, measurement: Measurement) -> Measurement:
        if self.prior is None:
            return measurement.normalised()
        return measurement._replace(operator=measurement.operator.normalised(False))

    def init(self, measurement: Measurement) -> AmpState:
        return AmpState(measurement.zeros(), 0 * measurement.y)

    def forward(self, state: AmpState, measurement: Measurement) -> AmpState:
        A, gains = measurement.operator, self.gains()
        v = measurement.y - A(state.x) + state.onsager
        r = state.x + self.B(self.B_start(A))(gains.step * v)
        r_var = gains.temperature * squared_norm(v) / A.M + 1e-20
        if self.prior is None:
            threshold = MINIMAX_THRESHOLD * r_var.sqrt()
            x = soft_threshold(r, threshold)
            divergence = soft_divergence(x, threshold)
        else:
            x, x_var, _ = self.prior.denoise(r, r_var, gains.bias, A.unit)
            x, divergence = gains.output * x, gains.output * total(x_var) / r_var
        return AmpState(x, v * (divergence / A.M))
