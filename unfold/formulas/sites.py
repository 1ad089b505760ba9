"""From r = x + N(0, r_var) to a coordinate's new site. Equation numbers follow Sippel and Fischer."""

from typing import Any, NamedTuple

from torch import clamp_max, clamp_min, exp, log, maximum, pow, sqrt, where

from unfold.algebra import abs2
from unfold.formulas import Entry, Scalar

VAMPIRE, KEEP, ABS, BOUNDED = range(4)  # the kinds of crossover
VAR_FLOOR = 1e-8  # of the posterior variance, as in the paper, in multiples of a non-zero's power
TABLE_LOW, TABLE_HIGH, TABLE_SIZE = -18.0, 9.0, 4096  # VAMPire's factor is tabulated over log(r_var / power)
LEAST_RATIO = 0.55  # of a bounded site's variance to r_var, in multiples of VAMPire's factor
NEGATIVE_WEIGHT = 0.1  # what a bounded site keeps of the magnitude of a negative precision
REACH = 2.0  # of a bounded site's mean from x, in multiples of the RMS of the prior's strongest component


class Denoised(NamedTuple):
    """What a crossover sees of a coordinate. Energies are averaged over the snapshots."""

    x_var: Entry
    r_var: Entry
    x_energy: Entry
    step_energy: Entry  # of x - r
    factor: Entry  # VAMPire's mmse(r_var) / (r_var - mmse(r_var)), for the kinds that use it


def crossover(
    kind: int, seen: Denoised, old_var: Entry, gains: Any, power: Scalar, ceiling: Scalar, least: Scalar
) -> Any:
    """The `push` and `keep` of `site_mean`, and the site's variance. `ceiling` is the prior's largest power.

    VAMPIRE is (13) and (14), rearranged so that nothing is divided by the MMSE. The others are (9) of expectation
    propagation, and differ where its precision would not be positive: KEEP keeps the old site, and ABS takes the
    magnitude. `least` is the smallest share of r_var that a difference from it resolves.
    """
    x_var, r_var, keep = clamp_min(seen.x_var, VAR_FLOOR * power), seen.r_var, gains.keep_mean
    if kind == VAMPIRE:
        push = gains.push * seen.factor
        var = gains.var * x_var + gains.spread * abs2(push) * seen.step_energy
    else:
        if kind == BOUNDED:
            ratio = bounded_ratio(seen, gains.spread, VAR_FLOOR * power, ceiling)
        elif kind == ABS:
            share, width = x_var / r_var, 0.02 * gains.spread  # the magnitude is rounded off near 0
            ratio = share / sqrt(abs2(1 - share) + width * width)
        else:
            ratio = x_var / maximum(r_var - x_var, least * r_var)
        push, var = gains.push * ratio, gains.var * ratio * r_var
    if kind == KEEP:
        valid = x_var < r_var
        push, keep, var = where(valid, push, 0.0), where(valid, keep, 1.0), where(valid, var, old_var)
    return push, keep, old_var * pow(var / old_var, gains.var_step)


def site_mean(x: Entry, r: Entry, old_mean: Entry, push: Entry, keep: Entry) -> Entry:
    mean = x + push * (x - r)
    return mean + keep * (old_mean - mean)


def bounded_ratio(seen: Denoised, spread: Scalar, floor: Scalar, ceiling: Scalar) -> Entry:
    """A site's variance over r_var, for a prior with Gaussian parts: (9), held where wrong entries do not lock in.

    There VAMPire gives a non-zero the variance r_var, and so counts y again in every iteration. Here its averaged
    factor only bounds the trust in a zero, so that r_var shrinks no faster than the errors do. A negative precision
    marks an entry in doubt, whose site becomes wide. The mean follows the variance, so that the linear stage still
    reproduces the denoiser's x, and both stay within what the prior's strongest component allows.
    """
    x_var, r_var = seen.x_var, seen.r_var  # a floor on x_var would pass for doubt where r_var is as small
    gap = 1 - x_var / r_var
    gap = maximum(maximum(gap, -NEGATIVE_WEIGHT * spread * gap), x_var / ceiling)
    ratio = clamp_max(clamp_min(maximum(x_var / gap, LEAST_RATIO * seen.factor * r_var), floor), ceiling) / r_var
    excess = ratio * seen.step_energy * ratio / (REACH * REACH * ceiling + seen.x_energy)  # 0 is always within reach
    return ratio / sqrt(clamp_min(excess, 1.0))


def table_place(r_var: Entry) -> Entry:
    """Where a variance, in multiples of a non-zero's power, lies among the table's knots. NaN lies at 0."""
    place = (log(r_var) - TABLE_LOW) * ((TABLE_SIZE - 1) / (TABLE_HIGH - TABLE_LOW))
    return where(place > 0, clamp_max(place, TABLE_SIZE - 1), 0.0)


# `Prior.denoise` for the kernels, where each step waits for the one before it: a mixture needs no logarithm here.


class Mixture(NamedTuple):
    """Some of the prior's components, given r. Their evidence over that of zero is `mass` exp(`top`)."""

    top: Entry
    mass: Entry
    mean: Entry
    var: Entry


def component(r: Entry, r_var: Entry, log_weight: Scalar, mean: Scalar, var: Scalar, half: Scalar) -> Mixture:
    """One Gaussian. `half` is 1 / 2 for real data, and 1 for complex."""
    total_var = r_var + var
    misfit, gain = abs2(r - mean) / total_var, var / total_var
    if var > 0:
        misfit += log(total_var / r_var)
    return Mixture(log_weight + half * (abs2(r) / r_var - misfit), 1.0, mean + gain * (r - mean), gain * r_var)


def merged(old: Mixture, new: Mixture) -> Mixture:
    lead = new.top - old.top
    lesser = exp(-clamp_max(maximum(lead, -lead), 100.0))
    rest, share = old.mass * where(lead > 0, lesser, 1.0), new.mass * where(lead > 0, 1.0, lesser)
    mass = rest + share
    rest, share = rest / mass, share / mass
    var = rest * old.var + share * (new.var + rest * abs2(new.mean - old.mean))
    return Mixture(maximum(old.top, new.top), mass, rest * old.mean + share * new.mean, var)


def sparse(log_odds: Entry, mass: Entry, energy: Entry, var: Entry) -> Any:
    """The probability of a non-zero and the variance of x, from a mixture's mass, mean energy and variance."""
    odds = mass * exp(clamp_max(clamp_min(log_odds, -40.0), 40.0))
    idle = 1 / (1 + odds)
    return odds * idle, odds * idle * (var + idle * energy)
