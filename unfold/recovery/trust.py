"""How far an answer can be trusted, and which of two is the better."""

import math

import torch
from torch import Tensor

from unfold.algebra import energy, in_double, reals_per_entry, total
from unfold.measurement import Measurement
from unfold.solving.solution import Solution, Status, share_of_x, shares_of_x

GROSS, MOST_ERROR = 0.1, 0.25  # shares of x's energy: a gross error, and the largest expected one that is `ok`
DOUBT = 0.012  # the share of it that may hang on the support before a vector is in doubt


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
    """The error that knowing the support would remove: p (1 - p) |m|^2 if x is m with probability p, or else 0."""
    assert solution.nonzero is not None and solution.x_var is not None
    return torch.minimum(energy(solution.x) * (solution.nonzero.clamp_min(1e-20).reciprocal() - 1), solution.x_var)


def crowded(solution: Solution, measurement: Measurement) -> Tensor:
    assert solution.nonzero is not None
    return total(solution.nonzero) > measurement.operator.measurements() / 4


def verdict(solution: Solution, measurement: Measurement) -> Solution:
    """Uncertain is a vector whose error may well be gross: above a tenth of x, and ten times an oracle's.

    The doubt's spread is large where it rests on a few strong entries. Unless A is tall, what seems to be noise
    beside a crowded support may be signal, so little doubt is too much. A support as large as y leaves no check at all.
    """
    assert solution.nonzero is not None and solution.noise_var is not None and solution.x_var is not None
    x, chance = solution.x, solution.nonzero
    doubts, sizes = (shares_of_x(each, x, measurement) for each in (_doubts(solution), energy(x) / chance**2))
    doubt, spread = total(doubts), total(doubts * sizes.nan_to_num().clamp_max(2 * GROSS)).sqrt()
    oracle = share_of_x(torch.minimum(chance * solution.noise_var, solution.x_var), x, measurement)
    risky = doubt + 4 * spread > (10 * oracle).clamp_min(GROSS)
    if measurement.noise_var is None:
        Phi = measurement.operator
        unchecked = (Phi.rank() == Phi.N) & (total(chance) > 0.95 * Phi.measurements())
        trapped = (Phi.measurements() < 1.5 * Phi.N) & crowded(solution, measurement) & (doubt > GROSS / 12)
        risky = risky | unchecked | trapped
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
