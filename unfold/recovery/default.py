"""What `recover` does by default: a short list of stages, each with one gate.

    stage          gate                                           cures
    fast layers    the matrix passes its self-test
    check          a shaky vector, if the matrix has few rows     wrong supports that fit y by chance
    search         every other matrix, or an unsettled vector     columns that are alike
    dense start    the search ends lost, or crowded and in doubt  signal taken for noise, where x is hardly sparse
    smooth prior   the search's support is vague                  signals that are compressible, not sparse
    weak columns   the columns differ in strength                 false entries that are huge in the user's units
    peeling        a few entries hold nearly all the energy       weak entries hidden by strong ones
    quiet start    the fast layers' support is in doubt           signal taken for noise, near the phase transition

All take a whitened measurement.
"""

from typing import Any

import numpy as np
import torch

from unfold.layers.base import Job
from unfold.layers.vamp_sbl import VampSbl
from unfold.machine.arithmetic import plain_arithmetic
from unfold.measurement import Measurement
from unfold.operators.base import Operator, once
from unfold.recovery.columns import has_weak_columns, judge_weak_columns
from unfold.recovery.fast_layers import QUIET_LAYERS, fast_layers, quiet_layers, shipped_kernel
from unfold.recovery.few_rows import checked, is_shaky, mistakes_show, shaky, tempered
from unfold.recovery.peeling import hides_nothing, peeled
from unfold.recovery.search import search
from unfold.recovery.self_test import easy_count, overconfidence
from unfold.recovery.smooth import smoothed, vague
from unfold.recovery.trust import better, crowded, in_doubt, lost, verdict
from unfold.solving.shortcut import screened
from unfold.solving.solution import Solution, Status, in_user_units, redo

FEW = 32  # rows or columns, up to which the fast layers can settle on a wrong answer whatever the matrix
GLANCE = 4  # fast layers, for peeling
MISLED, BLIND = 1.25, 3.0  # their overconfidence from which the search pays, and from which they cannot be trusted


def solve(measurement: Measurement, iterations: int | None = None) -> Solution:
    """The answer in the user's units. With `iterations` there are just so many fast layers, and no second tries."""
    matrix = measurement.operator
    if iterations is not None:
        whitened, blind = measurement.whitened(), overconfidence(matrix).view(-1, 1, 1) > BLIND
        return _finished(_layers(whitened, iterations).flagged(blind, Status.UNCERTAIN), whitened)
    if matrix.M <= FEW < matrix.N and mistakes_show(matrix):
        return _by_checked_layers(measurement)
    if min(matrix.M, matrix.N) <= FEW or (hard := overconfidence(matrix) > MISLED).all():
        return _by_search(measurement)
    if not hard.any():
        return _by_layers(measurement)
    groups = hard.nonzero().flatten(), (~hard).nonzero().flatten()
    parts = _by_search(measurement.rows(groups[0])), _by_layers(measurement.rows(groups[1]))
    return Solution.combine(lambda *fields: torch.cat(fields)[torch.cat(groups).argsort()], *parts)


def shortcut(A: Operator, y: np.ndarray, noise_var: np.ndarray) -> dict[str, Any] | None:
    """The fast layers' kernel on the user's y. Most answers are final after that, and never meet `solve`.

    So are those that pass a gate, but that the stage's first step would leave as they are.
    """
    if (easy := _easy_count(A)) is None:
        return None

    def run(y: np.ndarray, quiet: int) -> dict[str, Any] | None:
        job = Job(quiet + VampSbl.max_iterations, False, y.shape[1], noise_var)
        return screened(shipped_kernel(A, quiet, False), y, job, easy)

    if (fields := run(y, 0)) is None:
        return None
    if np.count_nonzero(rows := fields["dominated"]):
        given = noise_var[rows] if len(noise_var) > 1 else noise_var
        fields["final"][rows] = hides_nothing(shipped_kernel(A, 0, False), A, y, fields, Job(GLANCE, True, 1, given))
    if A.M <= FEW:
        fields["final"] &= ~is_shaky(fields["error"], fields["nonzero"][:, 0].sum(-1))
        fields["nonzero"] = fields["nonzero"] if len(noise_var) else tempered(fields["nonzero"])
    elif not len(noise_var) and np.count_nonzero(rows := fields["in_doubt"]):
        second = run(y[rows], QUIET_LAYERS)  # where the noise is real, it ends in doubt again
        fields["final"][rows] &= second is not None and second["in_doubt"]
    return fields


@once
@plain_arithmetic()
def _easy_count(A: Operator) -> float | None:
    """None unless the fast layers come first, and nothing need be done about weak columns."""
    if A.N <= FEW or (not mistakes_show(A) if A.M <= FEW else overconfidence(A) > MISLED):
        return None
    Phi = A.normalised(True).rotation(False).Phi
    return None if has_weak_columns(Phi) else float(easy_count(Phi))


def search_alone(measurement: Measurement, iterations: int | None = None) -> Solution:
    """`method="search"`: the sparse posterior, with no second tries."""
    whitened = measurement.in_double().whitened()
    return _finished(judge_weak_columns(search(whitened, iterations), whitened), whitened)


def _by_layers(measurement: Measurement) -> Solution:
    whitened = measurement.whitened()
    solution = peeled(_layers, whitened, GLANCE)
    if whitened.noise_var is None:
        solution = redo(in_doubt(solution, whitened) | solution.unsettled, _quiet_start, solution, whitened)
    if solution.unsettled.any():  # past the phase transition the search does no better, and takes the longest
        hopeless = in_doubt(solution, whitened) & crowded(solution, whitened)
        solution = redo(solution.unsettled & ~hopeless, _search_on, solution, whitened)
    return _finished(solution, whitened)


def _by_checked_layers(measurement: Measurement) -> Solution:
    whitened = measurement.whitened()
    solution = peeled(_layers, whitened, GLANCE)
    solution = _finished(redo(gate := shaky(solution, whitened), _check, solution, whitened), whitened)
    if whitened.noise_var is None:
        return solution._replace(nonzero=tempered(solution.nonzero).where(~gate, solution.nonzero))
    return solution


def _by_search(measurement: Measurement) -> Solution:
    """In double precision from the start, or rounding that depends on the batch would steer the sampler."""
    whitened = measurement.in_double().whitened()
    return _finished(peeled(_search, whitened, glance=1), whitened)


def _finished(solution: Solution, measurement: Measurement) -> Solution:
    return in_user_units(verdict(solution, measurement), measurement)


def _layers(measurement: Measurement, iterations: int | None) -> Solution:
    return judge_weak_columns(fast_layers(measurement, iterations), measurement)


def _check(solution: Solution, measurement: Measurement) -> Solution:
    return checked(_quiet_start(solution, measurement) if measurement.noise_var is None else solution, measurement)


def _search(measurement: Measurement, iterations: int | None, start: Solution | None = None) -> Solution:
    solution = judge_weak_columns(search(measurement, iterations, start), measurement)
    if iterations is None:
        stuck = in_doubt(solution, measurement) & crowded(solution, measurement)
        stuck |= lost(solution, measurement) | (solution.status == Status.UNCERTAIN)
        if start is None:
            solution = redo(stuck, _dense_start, solution, measurement)
        gate = stuck | vague(solution, measurement) | crowded(solution, measurement)
        solution = smoothed(gate, solution, measurement)
    return solution._replace(nats=None)


def _dense_start(solution: Solution, measurement: Measurement) -> Solution:
    """A chain that starts empty can take many non-zeros for noise. This one starts from the other side.

    That is the quiet layers' answer or, for a few independent columns, least squares. Then y may as well be all signal
    as all noise: a near tie goes to the signal, and a square matrix is told that there is no noise.
    """
    Phi, given = measurement.operator, measurement.noise_var
    tie = 16.0 * (solution.status == Status.UNCERTAIN)  # nats: the first chain ran out of slots
    if min(FEW, Phi.M) >= Phi.N and given is None:
        ones = torch.ones_like(solution.x[:, :1].real)
        start = solution._replace(x=ones, nonzero=ones, noise_var=measurement.full(1e-12))
        given = start.noise_var if Phi.M == Phi.N else None
        tie = tie + 5 + crowded(solution, measurement) * Phi.N / 2  # the prior's dislike of a full support
    else:
        start = quiet_layers(measurement) if given is None else fast_layers(measurement)
    second = judge_weak_columns(search(measurement._replace(noise_var=given), 1, start), measurement).after(solution)
    assert solution.nats is not None and second.nats is not None
    return second.where((second.nats < solution.nats + tie) & ~in_doubt(second, measurement), solution)


def _search_on(solution: Solution, measurement: Measurement) -> Solution:
    return _search(measurement.in_double(), None, solution).after(solution)


def _quiet_start(solution: Solution, measurement: Measurement) -> Solution:
    """Where the noise is real, this ends in doubt again, and is dropped."""
    second = judge_weak_columns(quiet_layers(measurement), measurement).after(solution)
    return solution.where(in_doubt(second, measurement), better(solution, second, measurement))
