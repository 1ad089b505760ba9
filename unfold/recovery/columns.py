"""Weak columns need stronger evidence.

The solvers see unit columns, and so expect a coefficient 1,000 times larger on a column that is 1,000 times weaker.
Sometimes they are right, as with features in different units. But where they are not, one false entry outweighs the
whole signal. So the entries that are certain say how large an ordinary coefficient is, in the user's units, and the
entries of weak columns are judged again: they are zero, ordinary or, rarely, as large as was assumed.
"""

import torch
from torch import Tensor

from unfold.algebra import abs2, energy, in_double, mean, reals_per_entry, total
from unfold.measurement import Measurement
from unfold.operators.base import Operator, once
from unfold.solving.solution import Solution

WEAK = 10.0  # times less energy than another column
CERTAIN = 50.0  # |x|^2 / x_var
LARGE = 3.0  # on a column with w times too little energy, a non-zero is as large as assumed so many times in w


@once
def column_scales(Phi: Operator) -> tuple[Tensor, Tensor]:
    """The squares that the columns were divided by, the largest being 1, and the same with about 0 for empty ones."""
    assert Phi.unit is not None
    scale = abs2(in_double(Phi.unit) / Phi.unit.amax(-1, keepdim=True)).clamp_min(1e-100)
    return scale, scale.where(Phi.column_energy() > 0, 1e-100)


@once
def has_weak_columns(Phi: Operator) -> Tensor:
    return column_scales(Phi)[1].amin(-1, keepdim=True) < 1 / WEAK


def judge_weak_columns(solution: Solution, measurement: Measurement) -> Solution:
    (scale, strength), uneven = column_scales(measurement.operator), has_weak_columns(measurement.operator)
    if not uneven.any():
        return solution
    assert solution.x_var is not None and solution.noise_var is not None and solution.nonzero is not None
    x, x_var, noise_var, nonzero = map(in_double, (solution.x, solution.x_var, solution.noise_var, solution.nonzero))
    h, noise_var, evidence = reals_per_entry(x) / 2, noise_var + 1e-50, energy(x) / x_var.clamp_min(1e-100)
    carrying, assumed, ordinary = _sizes(energy(x) * (evidence > CERTAIN), strength, noise_var)
    rarity = (LARGE * strength / carrying).clamp_max(1)

    # If it is not zero, an entry was seen as r = x + N(0, noise_var). Near 1, `nonzero` has too few digits.
    r = x / nonzero.clamp_min(1e-30)
    log_odds = torch.maximum(nonzero.logit(1e-30).clamp_max(15), (h * evidence - 10).where(nonzero > 0.999, -100))
    large_var, small_var = assumed + noise_var, ordinary * strength + noise_var
    for_small = h * ((large_var / small_var).log() + energy(r) * (1 / large_var - 1 / small_var))
    choices = 0 * log_odds, log_odds + rarity.log(), log_odds + (-rarity).log1p() + for_small
    _, large, small = torch.stack(choices).softmax(0)

    gain = ordinary * strength / small_var
    mean_gain = large + small * gain
    between = (large + small * gain**2 - mean_gain**2).clamp_min(0) * energy(r)
    within_large = (x_var / nonzero.clamp_min(1e-30) - (1 - nonzero) * energy(r)).clamp_min(0)
    within_small = ordinary * scale * noise_var / small_var
    again = mean_gain * r, between + large * within_large + small * within_small, large + small
    x, x_var, nonzero = (new.where(uneven & (rarity < 1), old) for new, old in zip(again, (x, x_var, nonzero)))
    return solution._replace(x=x, x_var=x_var, nonzero=nonzero)


def _sizes(energies: Tensor, strength: Tensor, noise_var: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The strength of the columns that carry the signal, and the variances of an assumed and an ordinary non-zero.

    `energies` are those of the certain entries. If there is none, one that is barely certain is made up, on a column of
    mean strength. If they are clearly larger on weaker columns, the weakest of those counts as carrying the signal.
    """
    strength = torch.cat([strength.expand_as(energies), mean(strength).expand_as(noise_var)], -1)
    energies = torch.cat([energies, CERTAIN * noise_var * (total(energies) == 0)], -1)
    certain = energies > 0
    assumed = total(energies) / total(certain)
    spread_in_user_units = total(energies / strength) / total(certain) / assumed
    larger_where_weak = total(certain * (spread_in_user_units * strength).log()) > 4  # twice the nats in favour
    typical = (total(energies * strength.log()) / total(energies)).exp()
    carrying = strength.where(certain, 1).amin(-1, keepdim=True).where(larger_where_weak, typical)
    near = certain & (carrying < WEAK * strength)
    return carrying, assumed, total(near * energies / strength) / total(near)
