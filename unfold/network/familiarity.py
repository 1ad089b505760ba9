"""Whether y is of the kind that a network was trained on: of its matrix, its units and its noise level.

A network's residual is no test of the noise alone, as a few layers leave more than that even on their own data. So it
solves vectors of its own problem, and an answer that lies well beyond those is a misfit.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from unfold.algebra import energy, in_double, squared_norm, total
from unfold.measurement import Measurement
from unfold.models import Facts

VECTORS = 256
MARGIN = 1.3
ROUGH_MARGIN = 4.0  # if the true signals have no prior, and the setting's only has their power


class Marks(NamedTuple):
    """Of each answer, as (batch, 1, 1)."""

    level: Tensor  # ||y||^2
    residual: Tensor
    unexplained: Tensor  # their ratio
    density: Tensor  # ||x||_1^2 / ||x||_2^2: about the number of non-zeros


def marks_of(x: Tensor, measurement: Measurement) -> Marks:
    """For x in the user's units, and a measurement with the matrix that made y."""
    level, residual, x_energy = (
        squared_norm(in_double(measurement.y)),
        squared_norm(in_double(measurement.residual(x))),
        energy(in_double(x)),
    )
    return Marks(level, residual, residual / level, total(x_energy.sqrt()) ** 2 / total(x_energy))


def own_marks(facts: Facts, like: Measurement, solve: Callable[[Tensor], Tensor]) -> Marks:
    """The marks of what `solve` makes of seeded vectors from the setting, measured `like` the user's."""
    generator, dtype = torch.Generator().manual_seed(0), like.y.dtype
    x = facts.prior.sample((VECTORS, facts.snapshots, facts.N), dtype, generator, facts.non_zeros)
    noise = torch.randn(VECTORS, facts.snapshots, facts.M, dtype=dtype, generator=generator)
    y = like.operator(x.to(like.y.device)) + math.sqrt(facts.noise_var) * noise.to(like.y.device)
    return marks_of(solve(y), like._replace(y=y))


def unfamiliar(marks: Marks, own: Marks, has_prior: bool, any_units: bool) -> Tensor:
    """A network that takes y in `any_units` may leave a large residual, if it is not a large share of y too."""
    margin = MARGIN if has_prior else ROUGH_MARGIN
    most = Marks(*(margin * mark.nanquantile(0.99) for mark in own))
    dense, noisy = marks.density > most.density, marks.residual > most.residual
    if any_units:
        usual = margin * own.unexplained.nanquantile(0.9)
        return dense | (marks.unexplained > most.unexplained) | (noisy & (marks.unexplained > MARGIN * usual))
    return dense | noisy | (marks.level > margin * most.level) | (margin**2 * marks.level < own.level.amin())
