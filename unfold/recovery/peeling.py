"""Beside a few strong entries, weak ones look like noise. So the solver also tries y without the strong ones.

No statistic of the residual tells many weak entries from noise. Only solving does, so a glance of a few iterations
comes first, and the work goes on where that halves the residual.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unfold.algebra import energy, reals_per_entry, total
from unfold.formulas.trust import has_room, is_strong, may_hide_some
from unfold.layers.base import Fused, Job
from unfold.machine.arithmetic import plain_arithmetic
from unfold.measurement import Measurement
from unfold.operators.base import Operator
from unfold.recovery.self_test import easy_count
from unfold.recovery.trust import better
from unfold.solving.solution import Solution, redo

GAIN = 0.5  # the share of the residual that a glance must get below
LEAD = 16.0  # nats for each real number per coordinate: a settled answer does not yield to one that fits the noise

Solver = Callable[[Measurement, int | None], Solution]  # with the number of iterations, or by its own rule


def peeled(solver: Solver, measurement: Measurement, glance: int, peels: int = 3) -> Solution:
    def at_a_glance(solution: Solution, measurement: Measurement) -> Solution:
        rest, unit = _without_strong(solution, measurement)
        left = rest.residual_energy(solver(rest, glance).x) * unit**2
        return redo(left < GAIN * measurement.residual_energy(solution.x), in_full, solution, measurement)

    def in_full(solution: Solution, measurement: Measurement) -> Solution:
        (rest, unit), strong = _without_strong(solution, measurement), _strong(solution)
        weak = peeled(solver, rest, glance, peels - 1).scaled(unit)
        assert weak.x_var is not None and weak.noise_var is not None and weak.nonzero is not None
        x_var, nonzero = torch.maximum(weak.x_var, strong * weak.noise_var), weak.nonzero.where(~strong, 1)
        both = weak._replace(x=solution.x * strong + weak.x, x_var=x_var, nonzero=nonzero).after(solution)
        return better(solution, both, measurement, LEAD * reals_per_entry(both.x))

    solution = solver(measurement, None)
    return redo(_dominated(solution, measurement), at_a_glance, solution, measurement) if peels else solution


@plain_arithmetic()
def hides_nothing(kernel: Fused | None, A: Operator, y: np.ndarray, first: dict[str, Any], glance: Job) -> Any:
    """The glance of `peeled` by a kernel, at those of its `first` answers to the user's y that are dominated."""
    rows = first["dominated"]
    x, x_var = (torch.from_numpy(first[name][rows]) for name in ("x", "x_var"))
    rest = y[rows] - A(x * is_strong(energy(x), x_var)).numpy()
    second = None if kernel is None else kernel(rest, glance)
    return second is not None and second.residual_energies() >= GAIN * first["answers"].residual_energies()[rows]


def _dominated(solution: Solution, measurement: Measurement) -> Tensor:
    assert solution.nonzero is not None and solution.noise_var is not None
    Phi = measurement.operator
    gate = has_room(total(solution.nonzero), easy_count(Phi), solution.noise_var, Phi.measurements(), Phi.N)
    if not gate.any():
        return gate
    strong_share = total(energy(solution.x) * _strong(solution)) / total(energy(solution.x))
    return gate & may_hide_some(strong_share, measurement.residual_energy(solution.x), Phi.N)


def _strong(solution: Solution) -> Tensor:
    assert solution.x_var is not None
    return is_strong(energy(solution.x), solution.x_var)


def _without_strong(solution: Solution, measurement: Measurement) -> tuple[Measurement, Tensor]:
    """The rest of y at unit power, and what it was divided by."""
    rest = measurement._replace(y=measurement.residual(solution.x * _strong(solution)), unit=None).at_unit_power()
    assert rest.unit is not None
    return rest, rest.unit
