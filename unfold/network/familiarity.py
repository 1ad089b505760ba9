"""Whether y is of the kind that a network was trained on: of its matrix, its units and its noise level.

A network's residual is no test of the noise alone, as a few layers leave more than that even on their own data. So it
solves vectors of its own problem, and an answer that lies well beyond those is a misfit.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unfold.algebra import energy, in_double, squared_norm, total
from unfold.operators.base import Operator
from unfold.settings.config import WITHOUT_PRIOR

VECTORS = 256
MARGIN = 1.3
ROUGH_MARGIN = 4.0  # if the true signals have no prior, and the setting's only has their power


class Marks(NamedTuple):
    """Of each answer, as (batch, 1, 1)."""

    level: Tensor  # ||y||^2
    residual: Tensor
    unexplained: Tensor  # their ratio
    density: Tensor  # ||x||_1^2 / ||x||_2^2: about the number of non-zeros


class Familiarity:
    """The limits that follow from what `solve` makes of seeded vectors, measured by the true operator `A`.

    A network that takes y in `any_units` may leave a large residual, if it is not a large share of y too.
    """

    def __init__(self, network: Any, A: Operator, solve: Callable[[Tensor], Tensor]) -> None:
        facts, first = network.facts, network.layer(0)
        blank = network.measurement(torch.ones(1, facts.snapshots, facts.M, dtype=A.dtype, device=A.device))
        self.A, self.any_units = A, first.prepare(blank).unit is not None and not first.needs_noise_var
        has_prior = not facts.fingerprint and network.config.get("problem", {}).get("signal") not in WITHOUT_PRIOR
        self.margin = MARGIN if has_prior else ROUGH_MARGIN
        generator = torch.Generator().manual_seed(0)
        x = facts.prior.sample((VECTORS, facts.snapshots, facts.N), A.dtype, generator, facts.non_zeros)
        noise = torch.randn(VECTORS, facts.snapshots, facts.M, dtype=A.dtype, generator=generator)
        y = A(x.to(A.device)) + math.sqrt(facts.noise_var) * noise.to(A.device)
        own = self.marks(solve(y), y)
        self.most = Marks(*(self.margin * mark.nanquantile(0.99) for mark in own))
        self.usual_share, self.least_level = self.margin * own.unexplained.nanquantile(0.9), own.level.amin()

    def marks(self, x: Tensor, y: Tensor) -> Marks:
        level, residual = (squared_norm(in_double(each)) for each in (y, y - self.A(x)))
        x_energy = energy(in_double(x))
        return Marks(level, residual, residual / level, total(x_energy.sqrt()) ** 2 / total(x_energy))

    def rejects(self, x: Tensor, y: Tensor) -> Tensor:
        """For x in the user's units."""
        marks, most = self.marks(x, y), self.most
        noisy = marks.residual > most.residual
        if self.any_units:
            odd = (marks.unexplained > most.unexplained) | (noisy & (marks.unexplained > MARGIN * self.usual_share))
        else:
            odd = noisy | (marks.level > self.margin * most.level) | (self.margin**2 * marks.level < self.least_level)
        return (odd | (marks.density > most.density)) & (marks.level > 0)
