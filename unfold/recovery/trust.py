"""How far an answer can be trusted, and which of two is the better."""

import math

import torch
from torch import Tensor

from unfold.algebra import energy, in_double, reals_per_entry, total
from unfold.formulas import trust as formulas
from unfold.formulas.trust import DOUBT, MOST_ERROR
from unfold.measurement import Measurement
from unfold.solving.solution import Solution, Status, share_of_x, shares_of_x


def expected_error(solution: Solution, measurement: Measurement) -> Tensor:
    assert solution.x_var is not None
    return share_of_x(solution.x_var, solution.x, measurement)


def lost(solution: Solution, measurement: Measurement) -> Tensor:
    """Whether much of x is expected to be wrong. Of an empty column's entry, nothing could be known."""
    assert solution.x_var is not None
    return share_of_x(solution.x_var * (measurement.operator.column_energy() > 0), solution.x, measurement) > MOST_ERROR


def in_doubt(solution: Solution, measurement: Measurement) -> Tensor:
    return share_of_x(_doubts(solution), solution.x, measurement) > DOUBT


def _doubts(solution: Solution) -> Tensor:
    assert solution.nonzero is not None and solution.x_var is not None
    return formulas.doubt_of(energy(solution.x), solution.x_var, solution.nonzero)


def crowded(solution: Solution, measurement: Measurement) -> Tensor:
    assert solution.nonzero is not None
    return formulas.crowded(total(solution.nonzero), measurement.operator.measurements())


def verdict(solution: Solution, measurement: Measurement) -> Solution:
    """Uncertain is a vector whose error may well be gross."""
    assert solution.nonzero is not None and solution.noise_var is not None and solution.x_var is not None
    x, chance, Phi = solution.x, solution.nonzero, measurement.operator
    doubts, shares = (shares_of_x(each, x, measurement) for each in (_doubts(solution), energy(x)))
    doubt, spread = total(doubts), total(doubts * formulas.stake(shares, chance)).sqrt()
    oracle = share_of_x(formulas.oracle_error(solution.noise_var, solution.x_var, chance), x, measurement)
    risky = formulas.risky(doubt, spread, oracle)
    if measurement.noise_var is None:
        risky = risky | formulas.noise_may_be_signal(doubt, total(chance), Phi.measurements(), Phi.N, Phi.rank())
    return solution.flagged(risky | lost(solution, measurement), Status.UNCERTAIN)


def better(first: Solution, second: Solution, measurement: Measurement, lead: float = 0.0) -> Solution:
    """`second` where it describes y in fewer nats, by more than `lead`.

    An answer so dense that it would fit any y replaces only one that is crowded itself.
    """
    saved = description_length(first, measurement) - description_length(second, measurement)
    fits_anything = total(_used(second)) > 0.8 * measurement.operator.measurements()
    return second.where((saved > lead) & (~fits_anything | crowded(first, measurement)), first)


def description_length(solution: Solution, measurement: Measurement) -> Tensor:
    """The nats that it takes to name x's k non-zeros, give their values to within the noise, and give the residual."""
    x_energy, used, N = in_double(energy(solution.x)), _used(solution), measurement.operator.N
    k, residual = total(used), in_double(measurement.residual_energy(solution.x))
    M = measurement.operator.measurements().double()
    spare = (M - k).clamp_min(1)
    noise_var = (residual / spare if measurement.noise_var is None else measurement.noise_var) + 1e-20
    values = spare * noise_var.log() + residual / noise_var + total(used * (1 + torch.log(x_energy + noise_var)))
    values = values + (M + 1).lgamma() - (spare + 1).lgamma() - k * M.log()  # log det of k random unit columns
    names = math.lgamma(N + 1) - (k + 1).lgamma() - (N - k + 1).lgamma()
    return (names + reals_per_entry(solution.x) / 2 * values).nan_to_num(math.inf)


def _used(solution: Solution) -> Tensor:
    """How far y, not the prior, fixes each entry. For a sparse prior that is about its probability."""
    assert solution.x_var is not None
    x_energy = in_double(energy(solution.x))
    return x_energy / (x_energy + solution.x_var + 1e-100)
