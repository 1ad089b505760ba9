"""The learned M-step, which `PowerLaw` explains."""

from typing import NamedTuple

from torch import clamp_max, clamp_min, log, sigmoid

from unfold.formulas import Entry, Scalar


class PowerLawGains(NamedTuple):
    odds: Scalar = 20.0
    odds_per_degree: Scalar = 1.0
    width: Scalar = 8.0
    exponent: Scalar = 6.0
    noise_exponent: Scalar = 0.0
    floor: Scalar = 0.1


class Law(NamedTuple):
    """What all entries of a vector share."""

    scale: Scalar  # 1 / (r_var width)
    log_odds: Scalar  # against a non-zero, where r is 0
    power: Scalar  # D exponent
    steepness: Scalar  # 2 exponent
    ceiling: Scalar  # the largest gain


def law_of(gains: PowerLawGains, r_var: Scalar, D: Scalar) -> Law:
    log_odds = log(gains.odds) + (D - 1) * gains.odds_per_degree + D * (gains.noise_exponent - 0.3) * (log(r_var) + 1)
    scale, ceiling = 1 / (r_var * gains.width), 1 / (1 + gains.floor * r_var)
    return Law(scale, clamp_max(log_odds, 30 * D), D * gains.exponent, 2 * gains.exponent, ceiling)


def switch(law: Law, r_energy: Entry, context: Entry) -> tuple[Entry, Entry]:
    """1 / (1 + m), and r times its derivative. `context` is 1 plus what the structure adds to U / width."""
    own = r_energy * law.scale
    base = own + context
    on = sigmoid(clamp_min(law.power * log(base) - law.log_odds, -30))
    return on, law.steepness * on * (1 - on) * own / base


def shrinkage(law: Law, on: Entry, rise: Entry) -> tuple[Entry, Entry]:
    """x / r and dx/dr."""
    return law.ceiling * on, law.ceiling * (on + rise)
