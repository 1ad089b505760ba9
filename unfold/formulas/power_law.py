"""The learned M-step, which `PowerLaw` explains."""

from typing import NamedTuple

from torch import clamp_max, clamp_min, exp, log, sigmoid, where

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


def evidence(law: Law, own: Entry, context: Entry) -> Entry:
    """-log m, where `own` is u / width, and `context` is 1 plus what the structure adds to that."""
    return clamp_min(law.power * log(own + context) - law.log_odds, -30)


def switch(law: Law, evidence: Entry, own: Entry, context: Entry) -> tuple[Entry, Entry]:
    """1 / (1 + m), and r times its derivative."""
    on = sigmoid(evidence)
    return on, law.steepness * on * (1 - on) * (own / (own + context))


def thinned(on: Entry, rise: Entry, cut: Scalar) -> tuple[Entry, Entry]:
    """The same for a switch that is exactly 0 up to `cut`, and still ends at 1."""
    return clamp_min(on - cut, 0) / (1 - cut), where(on > cut, rise, 0) / (1 - cut)


def least_energy(law: Law, cut: Scalar) -> Scalar:
    """The |r|^2 at which a switch without context reaches `cut`."""
    return (exp((law.log_odds + log(cut / (1 - cut))) / law.power) - 1) / law.scale


def shrinkage(law: Law, on: Entry, rise: Entry) -> tuple[Entry, Entry]:
    """x / r and dx/dr."""
    return law.ceiling * on, law.ceiling * (on + rise)
