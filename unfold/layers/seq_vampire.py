"""Sequential VAMPire (Sippel and Fischer, Algorithm 1)."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unfold.algebra import in_double
from unfold.errors import require
from unfold.kernels.sequential import Linear
from unfold.layers.parts import gaussian
from unfold.layers.parts.crossovers import Crossover, Sites
from unfold.layers.parts.schedules import Schedule, Tally, start_tally
from unfold.layers.parts.sequential import Rule, factorise, update
from unfold.layers.vampire import SiteLayer
from unfold.measurement import Measurement
from unfold.priors import Posterior


class SequentialState(NamedTuple):
    x: Tensor  # m_s, which is 0 for a coordinate that has not been updated yet
    x_var: Tensor
    active: Tensor
    sites: Sites  # in double precision
    tally: Tally
    linear: Linear | None


class SequentialVampire(SiteLayer):
    """One outer iteration: a pass over the coordinates that the schedule gives, updating one after another.

    `refresh` builds C^-1 anew before the pass, which a layer with its own A_t or noise gain must do.
    `inner_iterations` freezes the estimate after so many updates in all, to read it in the middle of a pass.
    """

    def __init__(
        self,
        crossover: Crossover,
        schedule: Schedule,
        refresh: bool = False,
        inner_iterations: int | None = None,
        **slots: Any,
    ) -> None:
        super().__init__(crossover, **slots)
        self.schedule, self.refresh, self.inner_iterations = schedule, refresh, inner_iterations

    def init(self, measurement: Measurement) -> SequentialState:
        mean, var = self.first_sites(measurement)
        tally = start_tally(measurement.y, measurement.operator.N)
        active = torch.full_like(var, self.prior.activity)
        sites = Sites(in_double(mean), torch.full_like(in_double(var), self.prior.var))
        return SequentialState(measurement.zeros(), var, active, sites, tally, None)

    def forward(self, state: SequentialState, measurement: Measurement) -> SequentialState:
        gains, sites, linear, counters = self.gains(), state.sites, state.linear, state.tally.counters
        A, B = self.matrices(measurement)
        if linear is None or self.refresh:
            noise_var = self.noise_var(measurement, gains)
            linear = factorise(A, measurement.y, noise_var, sites, self.schedule.needs_variances)
        variances = sites.var if linear.s is None else sites.var * (1 - sites.var * linear.s)  # Phi_jj
        order = self.schedule(variances.detach().squeeze(1), state.tally)

        shift = torch.zeros_like(state.active) + self.log_odds_shift(state.active, gains)
        before = Posterior(state.x, state.x_var, state.active)
        posterior, sites, linear = update(A, B, order, Rule(self.crossover, gains, shift), before, sites, linear)

        if self.inner_iterations is not None:
            number = counters.sum(-1, keepdim=True) + torch.arange(order.shape[1], device=order.device)
            late = torch.zeros_like(counters, dtype=torch.bool).scatter(1, order, number >= self.inner_iterations)
            posterior = Posterior(*(torch.where(late.unsqueeze(1), old, new) for old, new in zip(before, posterior)))
        counters = counters.scatter_add(1, order, torch.ones_like(order, dtype=counters.dtype))
        return SequentialState(*posterior, sites, Tally(counters, state.tally.seed), linear)

    def budget(self, N: int, iterations: int | None) -> tuple[int, bool]:
        updates, length = self.inner_iterations, self.schedule.length(N)
        if updates is not None:
            require(iterations is None, "give iterations or inner_iterations, not both")
            require(isinstance(updates, int) and updates > 0, f"inner_iterations must be 1 or more, not {updates}")
        elif iterations is None and length < N:  # a few updates can leave x as it was, which would pass for settled
            updates = 6 * N
        return super().budget(N, iterations if updates is None else math.ceil(updates / length))

    def multiplications(self, M: int, N: int) -> int:
        M = self.rows(M, N)
        update = 2 * M * M + (M * N if self.schedule.needs_variances else 0)
        return self.schedule.length(N) * update + (gaussian.multiplications(M, N) if self.refresh else 0)

    def workspace(self, M: int, N: int) -> int:
        return 2 * super().workspace(M, N)
