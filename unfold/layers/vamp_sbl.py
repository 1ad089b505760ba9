"""VAMP with a learned SBL M-step: the layer behind `unfold.recover`."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from unfold.algebra import energy, mean, pooled, reals_per_entry, squared_norm
from unfold.formulas import Scalar
from unfold.formulas import vamp_sbl as formulas
from unfold.formulas.power_law import PowerLawGains
from unfold.formulas.vamp_sbl import QUIET_NOISE, START_ACTIVITY, START_NOISE, VampSblGains, bounded
from unfold.layers.base import Fused, Layer
from unfold.layers.parts import rotated
from unfold.layers.parts.m_step import PowerLaw, is_plain
from unfold.layers.slots import Controller, LearnedGains
from unfold.measurement import Measurement
from unfold.operators.base import Operator


class Trend(NamedTuple):
    """How a vector's iterations are going, for the controller."""

    move: Tensor  # the last undamped change of p
    pace: Tensor  # its norm
    turn: Tensor  # the cosine between the last two: negative while p oscillates
    noise_misfit: Tensor
    prior_misfit: Tensor
    activity: Tensor  # the mean gain
    age: Tensor  # iterations so far
    constants: Tensor  # the features that never change

    def after(self, move: Tensor) -> "Trend":
        pace, inner = squared_norm(move).clamp_min(1e-30).sqrt(), torch.linalg.vecdot(move, self.move).real
        return self._replace(move=move, pace=pace, turn=formulas.cosine(pooled(inner.unsqueeze(-1)), pace, self.pace))


class VampSblState(NamedTuple):
    x: Tensor
    r: Tensor | None  # None before the first iteration
    r_var: Tensor  # as the M-step takes it, which learning may scale
    error_var: Tensor  # as the linear stage gives it
    gain: Tensor  # x / r
    slope: Tensor  # dx/dr
    divergence: Tensor  # its mean
    p: Tensor
    p_var: Tensor
    noise_var: Tensor
    trend: Trend | None


class VampSbl(Layer):
    """One iteration, on a whitened measurement, with a = mean(dx/dr):

        p         <- p + step ((x - a r) / (1 - a) - p)                   the Onsager correction, damped
        p_var     <- p_var + step (r_var a / (1 - a) - p_var)
        both variances move towards those that explain the residual       `rotated.misfits`
        r, r_var  =  the LMMSE estimate under N(p, p_var)                 `rotated.lmmse`
        x         =  r / (1 + r_var alpha)                                `PowerLaw`

    It needs no sparsity and no noise level, and has no weight that belongs to one matrix. With `hidden` units, a
    controller sets all gains anew for each vector and iteration, so that one layer serves very different problems.
    """

    max_iterations = 40
    tolerance = 0.04
    quiet = 0  # iterations that start from next to no noise, and in which no vector settles; needs a controller

    def __init__(self, m_step: PowerLaw, hidden: int = 0) -> None:
        super().__init__()
        self.m_step = m_step
        self.gains = LearnedGains(VampSblGains())
        self.sizes = [len(VampSblGains._fields), len(PowerLawGains._fields)]
        self.controller = Controller(15, hidden, sum(self.sizes)) if hidden else None

    def prepare(self, measurement: Measurement) -> Measurement:
        return measurement.whitened()

    def init(self, measurement: Measurement) -> VampSblState:
        Phi, x, one, trend = measurement.operator, measurement.zeros(), measurement.full(1.0), None
        noise_var = START_NOISE * Phi.load() if measurement.noise_var is None else measurement.known_noise_var()
        if self.controller is not None:
            constants = rotated.constant_features(Phi, reals_per_entry(x), measurement.noise_var is not None)
            trend = Trend(x, 0 * one, 0 * one, one, one, START_ACTIVITY * one, 0 * one, one * constants)
        return VampSblState(x, None, one, one, one, one, START_ACTIVITY * one, x, one, one * bounded(noise_var), trend)

    def forward(self, state: VampSblState, measurement: Measurement) -> VampSblState:
        Phi, own_offset, m_step_offset = measurement.operator, None, None
        if self.controller is not None and state.trend is not None:
            age, constants = state.trend.age, state.trend.constants
            if self.quiet:
                quiet = torch.where(age < self.quiet, QUIET_NOISE * Phi.load(), state.noise_var)
                state = state._replace(noise_var=quiet)
            seen = *formulas.features(state, state.trend, Phi.load()), constants
            own_offset, m_step_offset = self.controller(seen).split(self.sizes, -1)
        gains = self.gains(own_offset)

        p, p_var, noise_var, trend, residual = state.p, state.p_var, state.noise_var, state.trend, measurement.y
        if state.r is not None:
            step, stretch, p_var = formulas.crossover(gains, state.divergence, state.r_var, p_var)
            move = formulas.move_of(p, state.r, state.x, stretch)
            p = p + step * move
            residual = measurement.y - Phi(p)
            noise_misfit, prior_misfit = rotated.misfits(p_var, noise_var, residual, Phi)
            p_var = formulas.refitted(p_var, prior_misfit, gains.prior_rate)
            if measurement.noise_var is None:
                noise_var = formulas.refitted(noise_var, noise_misfit, gains.noise_rate)
            if trend is not None:
                move = move.detach() if self.gains.steadied else move  # training takes the trend as given
                trend = trend.after(move)._replace(noise_misfit=noise_misfit, prior_misfit=prior_misfit)

        r, error_var = rotated.lmmse(p, p_var, noise_var, residual, Phi)
        r_var = formulas.tempered(gains, error_var)
        gain, slope = self.m_step(r, r_var, m_step_offset)
        if trend is not None:
            trend = trend._replace(activity=mean(gain), age=trend.age + 1)
        divergence = formulas.divergence_of(mean(slope))
        return VampSblState(gain * r, r, r_var, error_var, gain, slope, divergence, p, p_var, noise_var, trend)

    def variances(self, state: VampSblState, measurement: Measurement) -> tuple[Tensor, Tensor]:
        return state.slope * state.error_var, state.noise_var

    def nonzero(self, state: VampSblState) -> Tensor:
        assert state.r is not None
        r_energy, D, N = energy(state.r), reals_per_entry(state.r), state.r.shape[-1]
        offset, slope = formulas.evidence_line(mean(state.gain), mean(state.gain * r_energy), state.error_var, D, N)
        return formulas.chance_of(offset, slope, r_energy)

    def settled(self, before: VampSblState, after: VampSblState, measurement: Measurement) -> Tensor:
        rate: Scalar = formulas.SLOWEST_RATE
        awake: Scalar = True
        if before.trend is not None and after.trend is not None:
            rate, awake = formulas.rate_of(after.trend.pace, before.trend.pace), after.trend.age > self.quiet
        change = squared_norm(after.x - before.x) / measurement.operator.N
        return awake & formulas.has_settled(change, rate, after, self.tolerance)

    def fused(self, layers: Sequence[Layer], A: Operator, whitened: bool = False) -> Fused | None:
        if not all(type(layer) is VampSbl and is_plain(layer.m_step) and not layer.m_step.cut for layer in layers):
            return None
        from unfold.layers.fused.vamp_sbl import FusedVampSbl

        return FusedVampSbl(layers, A, whitened)
