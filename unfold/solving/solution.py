"""What a solver found, and the checks that every solver's answer must pass."""

import math
from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unfold.algebra import abs2, energy, reals_per_entry, rows_of, total
from unfold.formulas.trust import contradicts_noise, explains
from unfold.measurement import Measurement


class Status(IntEnum):
    """Of several faults, the last in this list is reported."""

    OK = 0
    UNCERTAIN = 1
    UNSETTLED = 2
    MISFIT = 3
    DIVERGED = 4


class Solution(NamedTuple):
    """One row per vector."""

    x: Tensor  # (batch, snapshots, N)
    x_var: Tensor | None  # (batch, 1, N)
    noise_var: Tensor | None  # (batch, 1, 1)
    iterations: Tensor  # (batch, 1, 1)
    status: Tensor  # (batch, 1, 1)
    nonzero: Tensor | None = None  # (batch, 1, N)
    nats: Tensor | None = None  # (batch, 1, 1): about -log p(y), from solvers that are compared by it
    error: Tensor | None = None  # (batch, 1, 1), once in the user's units

    @staticmethod
    def combine(function: Callable[..., Tensor], *solutions: "Solution") -> "Solution":
        """`function` of the solutions' fields, one field at a time."""
        fields: list[Any] = [None if parts[0] is None else function(*parts) for parts in zip(*solutions)]
        return Solution(*fields)

    def where(self, keep: Tensor, other: "Solution") -> "Solution":
        return Solution.combine(lambda own, others: own.where(keep, others), self, other)

    def flagged(self, where: Tensor, status: Status) -> "Solution":
        return self._replace(status=torch.maximum(self.status, where * status))

    @property
    def unsettled(self) -> Tensor:
        return self.status == Status.UNSETTLED

    def after(self, first: "Solution") -> "Solution":
        """This second try, with the iterations of both."""
        return self._replace(iterations=first.iterations + self.iterations)

    def scaled(self, factor: Tensor) -> "Solution":
        """The solution for `factor` times y."""
        x_var, noise_var = (None if var is None else var * factor * factor for var in (self.x_var, self.noise_var))
        return self._replace(x=self.x * factor, x_var=x_var, noise_var=noise_var)


def redo(
    gate: Tensor,
    stage: Callable[[Solution, Measurement], Solution],
    solution: Solution,
    measurement: Measurement,
    size: int | None = None,
) -> Solution:
    """The solution with the stage's answer for the vectors that pass its gate: all at once, or `size` at a time."""
    rows = gate.flatten().nonzero().flatten()
    if not len(rows):
        return solution
    parts = [stage(rows_of(solution, some), measurement.rows(some)) for some in rows.split(size or len(rows))]
    return Solution.combine(lambda old, *new: old.index_put((rows,), torch.cat(new).to(old.dtype)), solution, *parts)


def in_user_units(solution: Solution, measurement: Measurement) -> Solution:
    """Checked against the measurement, and scaled back. An x that is not finite becomes 0."""
    residual = measurement.residual_energy(solution.x)
    whole = total(measurement.operator.row_weight() * energy(measurement.y))
    solution = solution.flagged(~explains(residual, whole), Status.DIVERGED)
    if measurement.noise_var is not None:
        M, D = measurement.operator.measurements(), reals_per_entry(measurement.y)
        solution = solution.flagged(contradicts_noise(residual, whole, measurement.noise_var, M, D), Status.MISFIT)

    x, x_var, noise_var, error = measurement.coefficients(solution.x), solution.x_var, solution.noise_var, None
    finite = x.sum((1, 2), keepdim=True).isfinite()
    if not finite.all():
        x, solution = torch.where(finite, x, 0), solution.flagged(~finite, Status.DIVERGED)
    if x_var is not None:
        error = share_of_x(x_var, solution.x, measurement).where(finite, math.inf)
        x_var = measurement.coefficients(measurement.coefficients(x_var))
    if noise_var is not None and measurement.unit is not None:
        noise_var = noise_var * abs2(measurement.unit)
    solution = solution._replace(
        x=x, x_var=x_var, noise_var=noise_var, status=solution.status * (whole != 0), error=error
    )
    if measurement.unit is not None and (silent := measurement.unit == 0).any():  # y or A is 0
        zeroed = Solution.combine(lambda field: field.masked_fill(silent, 0), solution)
        solution = zeroed._replace(iterations=solution.iterations)
    return solution


def shares_of_x(energies: Tensor, x: Tensor, measurement: Measurement) -> Tensor:
    """`energies` over ||x||^2, both from the layers' units, with the entries weighed as in the user's."""
    x_energy, unit = energy(x), measurement.operator.unit
    if unit is not None and unit.shape[-1] > 1:
        weight = (unit.amax(-1, keepdim=True) / unit.to(energies.dtype)).square()
        energies, x_energy = energies * weight, x_energy * weight
    return energies / total(x_energy)


def share_of_x(energies: Tensor, x: Tensor, measurement: Measurement) -> Tensor:
    return total(shares_of_x(energies, x, measurement)).nan_to_num(math.inf, math.inf)
