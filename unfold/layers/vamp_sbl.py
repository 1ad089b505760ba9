"""VAMP with a learned SBL M-step: the layer behind `unfold.recover`."""

from typing import NamedTuple

import torch
from torch import Tensor

from unfold.algebra import energy, mean, pooled, reals_per_entry, squared_norm, total
from unfold.layers.base import Layer
from unfold.layers.parts import rotated
from unfold.layers.parts.m_step import PowerLaw, PowerLawGains
from unfold.layers.slots import Controller, LearnedGains, Scalar
from unfold.measurement import Measurement

TINY = 1e-13  # the smallest variance, where x has unit power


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


class VampSblGains(NamedTuple):
    onsager: Scalar = 1.0
    damping: Scalar = 0.0
    var: Scalar = 1.0
    temperature: Scalar = 1.0
    noise_rate: Scalar = 0.5
    prior_rate: Scalar = 0.5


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

    def __init__(self, m_step: PowerLaw, hidden: int = 0) -> None:
        super().__init__()
        self.m_step = m_step
        self.gains = LearnedGains(VampSblGains())
        self.sizes = [len(VampSblGains._fields), len(PowerLawGains._fields)]
        self.controller = Controller(15, hidden, sum(self.sizes)) if hidden else None

    def prepare(self, measurement: Measurement) -> Measurement:
        return measurement.whitened()

    def init(self, measurement: Measurement) -> VampSblState:
        Phi, x, one = measurement.operator, measurement.zeros(), measurement.full(1.0)
        noise_var = 0.01 * Phi.N / Phi.rank() if measurement.noise_var is None else measurement.known_noise_var()
        trend = None
        if self.controller is not None:
            trend = Trend(x, 0 * one, 0 * one, one, one, 0.1 * one, 0 * one, _setting_features(measurement))
        return VampSblState(x, None, one, one, one, one, 0.1 * one, x, one, one * noise_var.clamp(TINY, 1e4), trend)

    def forward(self, state: VampSblState, measurement: Measurement) -> VampSblState:
        Phi, own_offset, m_step_offset = measurement.operator, None, None
        if self.controller is not None:
            own_offset, m_step_offset = self.controller(self.features(state, measurement)).split(self.sizes, -1)
        gains = self.gains(own_offset)

        p, p_var, noise_var, trend, residual = state.p, state.p_var, state.noise_var, state.trend, measurement.y
        if state.r is not None:
            a, step = state.divergence, torch.sigmoid(2 + 3 * gains.damping)
            stretch = (1 - gains.onsager * a).clamp_min(0.05).reciprocal()
            move = torch.lerp(state.r, state.x, stretch.to(p.dtype)).sub_(p)
            p = torch.addcmul(p, step, move)
            p_var = torch.addcmul(p_var, step, gains.var * state.r_var * a / (1 - a) - p_var)
            residual = measurement.residual(p)
            noise_misfit, prior_misfit = rotated.misfits(p_var, noise_var, residual, Phi)
            p_var = (p_var * prior_misfit ** gains.prior_rate.clamp_max(2)).clamp(TINY, 1e4)
            if measurement.noise_var is None:
                noise_var = (noise_var * noise_misfit ** gains.noise_rate.clamp_max(2)).clamp(TINY, 1e4)
            if trend is not None:
                move = move.detach() if self.gains.steadied else move  # training takes the trend as given
                pace = squared_norm(move).clamp_min(1e-30).sqrt()
                turn = pooled(torch.linalg.vecdot(move, trend.move).real.unsqueeze(-1)) / (pace * trend.pace + 1e-30)
                trend = Trend(move, pace, turn, noise_misfit, prior_misfit, trend.activity, trend.age, trend.constants)

        r, error_var = rotated.lmmse(p, p_var, noise_var, residual, Phi)
        r_var = (gains.temperature * error_var).clamp(TINY, 1e8)
        gain, slope = self.m_step(r, r_var, m_step_offset)
        if trend is not None:
            trend = trend._replace(activity=mean(gain), age=trend.age + 1)
        divergence = mean(slope).clamp(1e-3, 0.9)
        return VampSblState(gain * r, r, r_var, error_var, gain, slope, divergence, p, p_var, noise_var, trend)

    def features(self, state: VampSblState, measurement: Measurement) -> list[Tensor]:
        """What the controller sees, each of order 1."""
        Phi, trend = measurement.operator, state.trend
        assert trend is not None
        return [
            (state.r_var.log() / 3 + 1).clamp_min(-4),
            (10 * trend.activity + 1e-3).log(),
            ((state.noise_var / state.p_var).log() / 3).clamp(-4, 4),
            (10 * state.divergence).log(),
            2 * (state.divergence * Phi.N / Phi.rank()).clamp_max(1.5) - 1,
            trend.turn,
            (trend.noise_misfit.log() / 2).tanh(),
            (trend.prior_misfit.log() / 2).tanh(),
            2 / (1 + trend.age**2),
            (trend.age / 10).clamp_max(2.2) - 1,
            trend.constants,
        ]

    def variances(self, state: VampSblState, measurement: Measurement) -> tuple[Tensor, Tensor]:
        return state.slope * state.error_var, state.noise_var

    def nonzero(self, state: VampSblState) -> Tensor:
        """Under the Bernoulli-Gaussian prior that the M-step's gains suggest."""
        assert state.r is not None
        r_energy, h = energy(state.r), reals_per_entry(state.r) / 2
        activity = mean(state.gain).clamp(0.1 / r_energy.shape[-1], 0.999)
        signal_to_noise = mean(state.gain * r_energy) / (activity * state.error_var)
        slope = h * signal_to_noise / (1 + signal_to_noise) / state.error_var
        return torch.addcmul(activity.logit() - h * signal_to_noise.log1p(), slope, r_energy).sigmoid()

    def settled(self, before: VampSblState, after: VampSblState, measurement: Measurement) -> Tensor:
        """The change still to come, as a geometric series, is small against the posterior variance."""
        rate: Scalar = 0.8
        if before.trend is not None and after.trend is not None:
            rate = (after.trend.pace / (before.trend.pace + 1e-30)).clamp_max(rate)
        allowed = self.tolerance * (1 - rate) ** 2 * after.divergence * after.error_var + TINY
        return squared_norm(after.x - before.x) <= measurement.operator.N * allowed


def _setting_features(measurement: Measurement) -> Tensor:
    Phi, rank = measurement.operator, measurement.operator.rank()
    features = [
        (rank / Phi.N).log(),
        (total(Phi.row_energy().sqrt()) ** 2 / (rank * Phi.N)).log(),  # 0 for a flat spectrum
        (rank / 100).log().clamp(-3, 1) / 2,
        torch.full_like(rank, 2 - 2 * reals_per_entry(measurement.y) ** -0.5),
        torch.full_like(rank, float(measurement.noise_var is not None)),
    ]
    return torch.cat(features, -1).expand(measurement.y.shape[0], -1, -1)
