"""With few rows, the fast layers now and then settle on a wrong support, even if no two columns are alike.

Nearly always, what they leave as noise then makes their expected error large. So only such vectors are searched. That
holds for some matrices and not for others, and so each is tried first.
"""

from typing import Any

from torch import Tensor

from unfold.algebra import squared_norm, total
from unfold.measurement import Measurement
from unfold.operators.base import Operator, once
from unfold.recovery.columns import judge_weak_columns
from unfold.recovery.search import search
from unfold.recovery.self_test import easy_count, trials
from unfold.recovery.smooth import banded, smoothed, vague
from unfold.recovery.trust import expected_error, in_doubt, lost
from unfold.solving.solution import Solution, redo

FEWEST_ROWS, WIDEST = 24, 16  # rows, and columns per row, beyond which a matrix is not tried
TRIALS, TRIAL_SNR_DB, TRIAL_LOAD = 512, 40, 2.5  # the last in multiples of an easy number of non-zeros
SHAKY = 0.015  # the expected error, as a share of x, times the number of non-zeros
ROUNDS = 4  # enough to include one flood
SEVERAL = 2.5  # non-zeros: where the search finds fewer, further tries hardly ever gain


def is_shaky(error: Any, count: Any) -> Any:
    """For tensors and arrays alike, as is `tempered`."""
    return error * count > SHAKY


def tempered(chance: Any) -> Any:
    """The fast layers take a noise variance from few rows for exact. So odds above even hold only at their root."""
    return chance.clip(max=chance**0.5 / (chance**0.5 + abs(1 - chance) ** 0.5))


def shaky(solution: Solution, measurement: Measurement) -> Tensor:
    assert solution.nonzero is not None
    return is_shaky(expected_error(solution, measurement), total(solution.nonzero)) | solution.unsettled


@once
def mistakes_show(A: Operator) -> bool:
    """Whether nearly all of some demanding trials end not shaky, and at most one of those far worse than expected.

    A matrix per vector is not tried, as that takes longer than the search.
    """
    if not A.shared or A.M < FEWEST_ROWS or A.N > WIDEST * A.M:
        return False
    Phi = A.normalised(True).rotation(False).Phi
    x, found = trials(Phi, {TRIAL_SNR_DB: TRIALS}, TRIAL_LOAD * easy_count(Phi))
    assert found.x_var is not None and found.nonzero is not None
    expected = total(found.x_var)
    firm = ~is_shaky(expected / squared_norm(found.x), total(found.nonzero)) & ~found.unsettled
    wrong = ~(squared_norm(found.x - x) < 20 * expected)
    return bool(firm.sum() >= 0.95 * TRIALS and (firm & wrong).sum() <= 1)


def checked(start: Solution, measurement: Measurement) -> Solution:
    """A short search from the fast layers' support, and second tries where that finds several non-zeros.

    On a matrix that passes its trials, the smooth prior gains only on signals that come in bands.
    """
    measurement = measurement.in_double()
    solution = judge_weak_columns(search(measurement, ROUNDS, start), measurement).after(start)
    assert solution.nonzero is not None
    several = total(solution.nonzero) > SEVERAL
    solution = redo(several & in_doubt(solution, measurement), _empty_start, solution, measurement)
    gate = several & vague(solution, measurement) & banded(solution) & ~lost(solution, measurement)
    return smoothed(gate, solution, measurement)._replace(nats=None)


def _empty_start(solution: Solution, measurement: Measurement) -> Solution:
    second = judge_weak_columns(search(measurement), measurement).after(solution)
    assert solution.nats is not None and second.nats is not None
    return second.where(second.nats < solution.nats, solution)
