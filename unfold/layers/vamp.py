"""Vector AMP (Rangan, Schniter and Fletcher), with a known prior or one tuned by EM."""

from typing import NamedTuple

import torch
from torch import Tensor

from unfold.algebra import energy, mean, or_one, squared_norm, total
from unfold.errors import require
from unfold.formulas import Scalar
from unfold.layers.base import Layer
from unfold.layers.parts import gaussian, rotated
from unfold.layers.slots import Gains
from unfold.measurement import Measurement
from unfold.priors import Prior, bernoulli_gaussian

EVEN_ODDS = bernoulli_gaussian(0.5)


class VampState(NamedTuple):
    x: Tensor
    x_var: Tensor
    p: Tensor  # the linear stage's prior
    p_var: Tensor
    noise_var: Tensor
    activity: Tensor  # of the tuned prior, as is the power of a non-zero
    power: Tensor
    r: Tensor | None  # the denoiser's input; None before the first iteration
    r_var: Tensor | None


class VampGains(NamedTuple):
    noise: Scalar = 1.0
    temperature: Scalar = 1.0
    bias: Scalar = 0.0
    var: Scalar = 1.0


class Vamp(Layer):
    """One iteration of VAMP in its SVD form: the crossover, the LMMSE stage, the denoiser.

    Without a `prior`, a Bernoulli-Gaussian prior and the noise variance are tuned to each vector by EM. One variance
    cannot describe columns of unequal norm, so they are normalised and their norms move into the denoiser, unless
    `normalise` is off. `step` below 1 damps the crossover.
    """

    max_iterations = 100

    def __init__(
        self, prior: Prior | None, normalise: bool = True, step: float | None = None, gains: type[Gains] = Gains
    ) -> None:
        super().__init__()
        self.prior, self.normalise = prior, normalise
        self.step = step if step is not None else 0.8 if prior is None else 1.0
        require(0 < self.step <= 1, f"step must lie in (0, 1], not {step}")
        self.needs_noise_var = prior is not None
        self.gains = gains(VampGains())

    def prepare(self, measurement: Measurement) -> Measurement:
        if self.prior is None:
            return measurement.whitened() if self.normalise else measurement.normalised().rotated()
        measurement = measurement._replace(operator=measurement.operator.normalised(self.normalise))
        return gaussian.shortened(measurement) if self.skips_svd(measurement) else measurement.rotated()

    def skips_svd(self, measurement: Measurement) -> bool:
        """A GPU takes a batch's SVDs one by one, but its Cholesky factors at once. Tuning by EM needs the SVD."""
        return self.prior is not None and measurement.y.is_cuda and not measurement.operator.shared

    def init(self, measurement: Measurement) -> VampState:
        Phi, p, p_var = measurement.operator, measurement.zeros(), measurement.full(1.0)
        if self.prior is not None and Phi.unit is not None:
            p, p_var = p + self.prior.mean * Phi.unit, p_var * self.prior.var * mean(Phi.unit**2)
        noise_var = 0.01 * mean(Phi.row_energy()) if measurement.noise_var is None else measurement.known_noise_var()
        noise_var = noise_var + 1e-14 * p_var
        return VampState(p, p_var, p, p_var, noise_var, measurement.full(0.3), p_var / 0.3, None, None)

    def forward(self, state: VampState, measurement: Measurement) -> VampState:
        gains, Phi = self.gains(), measurement.operator
        p, p_var, noise_var = state.p, state.p_var, state.noise_var
        if state.r is not None and state.r_var is not None:
            share = (mean(state.x_var) / state.r_var).clamp_min(1e-6)
            step = self.step * (share < 1).to(share.dtype)  # a precision that is not positive keeps the old message
            share = share / or_one(1 - share)
            p = torch.lerp(p, torch.lerp(state.x, state.r, -share.to(p.dtype)), step.to(p.dtype))
            p_var = torch.lerp(p_var, (gains.var * state.r_var * share).clamp_min(1e-30), step)
        residual = measurement.residual(p)
        if measurement.noise_var is None:
            for _ in range(3):
                share = noise_var / (p_var * Phi.row_energy() + noise_var)
                expected = share**2 * energy(residual) + share * p_var * Phi.row_energy()
                noise_var = total(Phi.row_weight() * expected) / Phi.measurements() + 1e-14
        if self.skips_svd(measurement):
            q, s = gaussian.project(Phi.dense(), p_var, gains.noise * noise_var, residual)
            r, r_var = p + q / mean(s), gaussian.cavity_var(1 / mean(s), p_var)
        else:
            r, r_var = rotated.lmmse(p, p_var, gains.noise * noise_var, residual, Phi)

        r_var, activity, power = gains.temperature * r_var, state.activity, state.power
        if self.prior is not None:
            x, x_var, _ = self.prior.denoise(r, r_var, gains.bias, Phi.unit)
        else:
            for _ in range(5):
                x, x_var, active = EVEN_ODDS.denoise(r, r_var, activity.logit() + gains.bias, power.sqrt())
                activity = mean(active).clamp(0.5 / Phi.N, 1 - 1e-4)
                power = (squared_norm(x) + total(x_var)) / (activity * Phi.N) + 1e-14
                r_var = (squared_norm(r - x) + total(x_var)) / Phi.N + 1e-14
        return VampState(x, x_var, p, p_var, noise_var, activity, power, r, r_var)

    def variances(self, state: VampState, measurement: Measurement) -> tuple[Tensor, Tensor]:
        return state.x_var, state.noise_var
