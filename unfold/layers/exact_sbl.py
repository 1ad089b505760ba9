"""Sparse Bayesian learning with the exact Gaussian posterior (Tipping 2001; Wipf and Rao 2004)."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from unfold.algebra import energy, reals_per_entry, squared_norm, total
from unfold.formulas import Scalar
from unfold.layers.base import Layer
from unfold.layers.parts import gaussian
from unfold.layers.parts.m_step import Start, em_prior_var, em_variance
from unfold.layers.slots import Controller, LearnedGains
from unfold.measurement import Measurement


class Fit(NamedTuple):
    """What an M-step needs of the last posterior."""

    s: Tensor  # a_j^H C^-1 a_j
    surprise: Tensor  # |a_j^H C^-1 y|^2 / s_j, which is 1 on average if the prior is right
    residual_energy: Tensor
    age: Tensor  # iterations so far


class ExactState(NamedTuple):
    x: Tensor
    prior_var: Tensor  # 1 / alpha
    noise_var: Tensor  # 1 / gamma
    fit: Fit | None  # None before the first iteration


def determined(state: ExactState) -> Tensor:
    """1 - alpha_j Sigma_jj: how far the data, not the prior, fix each coordinate."""
    assert state.fit is not None
    return (state.prior_var * state.fit.s).clamp_max(1)


def posterior_var(state: ExactState) -> Tensor:
    return state.prior_var * (1 - determined(state))


def spare_measurements(state: ExactState, measurement: Measurement) -> Tensor:
    return (measurement.operator.measurements() - total(determined(state))).clamp_min(1e-3)


def em_step(state: ExactState, fit: Fit, measurement: Measurement) -> tuple[Tensor, Tensor]:
    """1 / alpha = |x|^2 + Sigma_jj and 1 / gamma = (||y - A x||^2 + sum(determined) / gamma) / M."""
    expected = fit.residual_energy + total(determined(state)) * state.noise_var
    return em_prior_var(state.x, posterior_var(state)), em_variance(expected, measurement.operator.measurements())


def mackay_step(state: ExactState, fit: Fit, measurement: Measurement) -> tuple[Tensor, Tensor]:
    """1 / alpha = |x|^2 / determined and 1 / gamma = ||y - A x||^2 / (M - sum(determined))."""
    noise_var = em_variance(fit.residual_energy, spare_measurements(state, measurement))
    return em_variance(state.prior_var * fit.surprise), noise_var


class StepGains(NamedTuple):
    surprise: Scalar = 1.3
    pruning: Scalar = 0.15
    growth: Scalar = 0.0
    floor: Scalar = 1e-3
    noise_rate: Scalar = 0.5
    noise_growth: Scalar = 0.0


class LearnedStep(nn.Module):
    """MacKay's rule with learned exponents, of which (1, 0, 0) is the classical choice:

        log prior_var += surprise_gain log(surprise) + pruning log(determined) + growth
        log noise_var += noise_rate log(MacKay's noise_var / noise_var) + noise_growth

    No coordinate falls below `floor` in `determined`, so a pruned one can return. With `hidden` units, one controller
    sets the gains for each vector and another corrects each coordinate's step.
    """

    def __init__(self, hidden: int = 0) -> None:
        super().__init__()
        self.gains = LearnedGains(StepGains())
        self.controller = Controller(10, hidden, len(StepGains._fields) + 3) if hidden else None
        self.coordinate_controller = Controller(7, hidden // 2, 1) if hidden else None

    def forward(self, state: ExactState, fit: Fit, measurement: Measurement) -> tuple[Tensor, Tensor]:
        share = determined(state)
        log_surprise, log_share = (fit.surprise + 1e-3).log(), (share + 1e-30).log()
        noise_misfit = fit.residual_energy / (state.noise_var * spare_measurements(state, measurement))
        log_misfit = noise_misfit.clamp(1e-2, 1e2).log()

        offset, correction = None, torch.zeros_like(share)
        if self.controller is not None and self.coordinate_controller is not None:
            features = self.features(state, fit, log_misfit, measurement)
            offset, context = self.controller(torch.broadcast_tensors(*features)).split([len(StepGains._fields), 3], -1)
            own = [log_surprise / 2, log_share.clamp_min(-12) / 3 + 1, 2 * share - 1, (1 - share + 1e-4).log() / 3]
            inputs = [feature.unsqueeze(-1) for feature in (*own, *context.split(1, -1))]
            correction = self.coordinate_controller(torch.broadcast_tensors(*inputs)).squeeze(-1)
        gains = self.gains(offset)

        step = gains.surprise * log_surprise + gains.pruning * log_share + gains.growth + correction
        prior_var = state.prior_var * step.clamp(-6, 4).exp()
        floor = torch.minimum(gains.floor.clamp_max(0.1) / fit.s, state.prior_var)
        noise_var = state.noise_var * (gains.noise_rate * log_misfit + gains.noise_growth).clamp(-4, 4).exp()
        return torch.maximum(prior_var, floor).clamp_max(1e6), noise_var.clamp(1e-12, 1e4)

    def features(self, state: ExactState, fit: Fit, log_misfit: Tensor, measurement: Measurement) -> list[Tensor]:
        Phi, share, one = measurement.operator, determined(state), torch.ones_like(fit.age)
        return [
            (state.noise_var.log() / 4 + 1).clamp_min(-3),
            (log_misfit / 2).tanh(),
            4 * total(share) / Phi.measurements() - 1,
            4 * total(share * (1 - share)) / (total(share) + 1e-3) - 1,
            (total(share) / Phi.N + 1e-3).log() / 2 + 1,
            (Phi.measurements() / Phi.N).log().clamp_max(1),
            2 / fit.age,
            (fit.age / 10).clamp_max(2) - 1,
            one * (1 - reals_per_entry(state.x) ** -0.5) * 2,
            one * (measurement.noise_var is not None),
        ]


class ExactSbl(Layer):
    """An M-step from the previous posterior, then the posterior: x = diag(prior_var) A^H C^-1 y.

    It costs M^2 N per vector, but needs no assumption about A, so it also serves coherent matrices. All but x is in
    double precision: at a high SNR the variances spread further than single precision can hold.
    """

    max_iterations = 100

    def __init__(self, m_step: Callable[..., tuple[Tensor, Tensor]], start: str = "data") -> None:
        super().__init__()
        self.m_step, self.start = m_step, Start(start)

    def prepare(self, measurement: Measurement) -> Measurement:
        return gaussian.shortened(self.start(measurement))

    def init(self, measurement: Measurement) -> ExactState:
        x, measurement = measurement.zeros(), measurement.in_double()
        prior_var = measurement.y.real.new_ones(1, 1, measurement.operator.N)  # shared, and so is the first factor of C
        noise_var = self.start.noise_var * prior_var[..., :1]
        if measurement.noise_var is not None:
            noise_var = measurement.known_noise_var() + 1e-12
        return ExactState(x, prior_var, noise_var, None)

    def forward(self, state: ExactState, measurement: Measurement) -> ExactState:
        measurement = measurement.in_double()
        prior_var, noise_var, age = state.prior_var, state.noise_var, measurement.full(1.0)
        if state.fit is not None:
            prior_var, new_noise_var = self.m_step(state, state.fit, measurement)
            noise_var, age = new_noise_var if measurement.noise_var is None else noise_var, state.fit.age + 1
        q, s = gaussian.project(measurement.A, prior_var, noise_var, measurement.y)
        x, s = prior_var * q, s.clamp_min(1e-30)
        fit = Fit(s, energy(q) / s, measurement.residual_energy(x), age)
        return ExactState(x.to(state.x.dtype), prior_var, noise_var, fit)

    def variances(self, state: ExactState, measurement: Measurement) -> tuple[Tensor, Tensor]:
        return posterior_var(state).to(state.x.real.dtype), state.noise_var.to(state.x.real.dtype)

    def settled(self, before: ExactState, after: ExactState, measurement: Measurement) -> Tensor:
        """The change is small against the posterior's spread, and no variance is still growing fast."""
        small = squared_norm(after.x - before.x) <= 1e-3 * total(posterior_var(after)) + 1e-13 * squared_norm(after.x)
        return small & (after.prior_var <= 1.5 * before.prior_var).all(-1, keepdim=True)

    def workspace(self, M: int, N: int) -> int:
        return 2 * gaussian.shortened_workspace(M, N)

    def multiplications(self, M: int, N: int) -> int:
        return gaussian.multiplications(gaussian.rows(M, N), N)


class ClassicalSbl(ExactSbl):
    """With EM's or MacKay's M-step, which start far from the answer and may creep towards it."""

    def settled(self, before: ExactState, after: ExactState, measurement: Measurement) -> Tensor:
        """The spread must have stopped shrinking too: while it is far too wide, any change looks small against it."""
        if before.fit is None:
            return torch.zeros_like(after.x[:, :1, :1], dtype=torch.bool)
        spread = total(posterior_var(after))
        steady = total(posterior_var(before)) - spread <= torch.minimum(0.1 * spread, 0.01 * squared_norm(after.x))
        return steady & super().settled(before, after, measurement)
