"""VAMP with individual variances: expectation propagation and VAMPire (Sippel and Fischer, section II)."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from unfold.algebra import abs2, in_double, product, squared_length, squared_norm, total
from unfold.layers.base import Layer
from unfold.layers.parts import gaussian
from unfold.layers.parts.crossovers import Crossover, SiteGains, Sites
from unfold.layers.slots import Gains
from unfold.measurement import Measurement
from unfold.operators.base import Matrix
from unfold.priors import Posterior

LEAST_NOISE = 1e-7  # of the power of y, for wide sites: beside their variance, a smaller r_var is lost in rounding


class VampireState(NamedTuple):
    x: Tensor  # m_s
    x_var: Tensor
    active: Tensor
    sites: Sites
    r: Tensor | None  # the denoiser's input; None before the first iteration
    r_var: Tensor | None


class SiteLayer(Layer):
    """What the parallel and the sequential solver share: the slots, the start and the denoiser.

    `count` is the number of non-zeros, if every signal has exactly so many. The i.i.d. prior cannot say that; a
    learned gain then lowers a coordinate's odds when the others already account for `count`, and raises them otherwise.
    """

    needs_noise_var = True
    max_iterations = 50
    tolerance = 1e-6

    def __init__(
        self,
        crossover: Crossover,
        A: nn.Module | None = None,
        B: nn.Module | None = None,
        gains: type[Gains] = Gains,
        count: int | None = None,
    ) -> None:
        super().__init__()
        self.crossover, self.prior, self.count = crossover, crossover.prior, count
        self.A, self.B = A or nn.Identity(), B
        self.gains = gains(SiteGains())

    @property
    def learns_matrices(self) -> bool:
        """A_t and B_t have the user's M rows, so that such a layer cannot shorten a tall problem."""
        return self.B is not None or not isinstance(self.A, nn.Identity)

    def prepare(self, measurement: Measurement) -> Measurement:
        return measurement if self.learns_matrices else gaussian.shortened(measurement)

    def rows(self, M: int, N: int) -> int:
        return M if self.learns_matrices else gaussian.rows(M, N)

    def matrices(self, measurement: Measurement) -> tuple[Tensor, Tensor | None]:
        """A_t, and B_t unless it is A_t^H."""
        A = self.A(measurement.operator).dense()
        return A, None if self.B is None else self.B(Matrix(A.mH)).dense()

    def noise_var(self, measurement: Measurement, gains: SiteGains) -> Tensor:
        noise_var = gains.noise * measurement.known_noise_var()
        if not self.crossover.needs_double:
            return noise_var
        return torch.maximum(noise_var, LEAST_NOISE * squared_norm(measurement.y) / measurement.operator.measurements())

    def first_sites(self, measurement: Measurement) -> Sites:
        return Sites(measurement.zeros() + self.prior.mean, measurement.full(self.prior.var, measurement.operator.N))

    def log_odds_shift(self, active: Tensor, gains: SiteGains) -> Tensor | float:
        if self.count is None:
            return gains.bias
        doubt = active * (1 - active)
        missing = self.count - 0.5 - (total(active) - active)
        return gains.bias + gains.count * missing / (gains.count_slack + total(doubt) - doubt)

    def variances(self, state: VampireState, measurement: Measurement) -> tuple[Tensor, Tensor | None]:
        return state.x_var, measurement.noise_var

    def nonzero(self, state: VampireState) -> Tensor:
        return state.active

    def workspace(self, M: int, N: int) -> int:
        numbers = gaussian.workspace(M, N) if self.learns_matrices else gaussian.shortened_workspace(M, N)
        return numbers * (2 if self.crossover.needs_double else 1)


class Vampire(SiteLayer):
    """One parallel iteration: the crossover from the previous one, the linear stage (5), (10), (11), the denoiser.

    In that order, a layer's parameters reach its own output. With columns a_j of A_t and rows b_j^H of B_t,

        r_j     = site_mean_j + b_j^H C^-1 e / b_j^H C^-1 a_j
        r_var_j = b_j^H C^-1 b_j / |b_j^H C^-1 a_j|^2 - site_var_j

    which is the error of that filter for any B_t, and the paper's (10) for B_t = A_t^H.
    """

    def init(self, measurement: Measurement) -> VampireState:
        sites = self.first_sites(measurement)
        return VampireState(sites.mean, sites.var, torch.full_like(sites.var, self.prior.activity), sites, None, None)

    def forward(self, state: VampireState, measurement: Measurement) -> VampireState:
        gains, sites = self.gains(), state.sites
        if state.r is not None:
            sites = self.crossover(Posterior(state.x, state.x_var, state.active), state.r, state.r_var, sites, gains)
        r, r_var = self.linear_stage(sites, measurement, gains)
        posterior = self.prior.denoise(r, r_var, gains.bias)
        if self.count is not None:
            posterior = self.prior.denoise(r, r_var, self.log_odds_shift(posterior.active, gains))
        return VampireState(*posterior, sites, r, r_var)

    def linear_stage(self, sites: Sites, measurement: Measurement, gains: SiteGains) -> tuple[Tensor, Tensor]:
        (A, B), y, noise_var = self.matrices(measurement), measurement.y, self.noise_var(measurement, gains)
        if self.crossover.needs_double:
            A, noise_var, sites = in_double(A), in_double(noise_var), Sites(*map(in_double, sites))
        e = y - product(A, sites.mean)
        if B is None:
            q, s = gaussian.project(A, sites.var, noise_var, e)
            s = s.clamp_min(1e-30)
            step, error_var = q / s, 1 / s
        else:
            factor = gaussian.covariance_factor(A, sites.var, noise_var)
            a, b, e = (gaussian.whiten(factor, columns) for columns in (A, B.mH.to(A.dtype), e.mT))
            b_e = e.mT @ b.conj()  # b_j^H C^-1 e, and so on
            b_a = (b.conj() * a).sum(1, keepdim=True) + 1e-15
            b_b = squared_length(b, 1).clamp_min(1e-15)
            step, error_var = b_e / b_a, b_b / abs2(b_a)
        r, r_var = sites.mean + step, gaussian.cavity_var(error_var, sites.var)
        return r.to(y.dtype), gains.temperature * r_var.to(y.real.dtype)

    def multiplications(self, M: int, N: int) -> int:
        return gaussian.multiplications(self.rows(M, N), N) + (0 if self.B is None else M * M * N // 2)
