"""The steps of a `VampSbl` iteration, in their order. Phi has orthogonal rows, whose energies are the `square`s."""

from typing import Any, NamedTuple

from torch import clamp, clamp_max, clamp_min, exp, log, sigmoid

from unfold.formulas import Entry, Scalar

TINY = 1e-13  # the smallest variance, where x has unit power
START_NOISE, QUIET_NOISE = 1e-2, 1e-4  # as shares of y's power
START_ACTIVITY = 0.1
SLOWEST_RATE = 0.8  # by which the moves of p are taken to shrink


class VampSblGains(NamedTuple):
    onsager: Scalar = 1.0
    damping: Scalar = 0.0
    var: Scalar = 1.0
    temperature: Scalar = 1.0
    noise_rate: Scalar = 0.5
    prior_rate: Scalar = 0.5


def bounded(var: Scalar) -> Scalar:
    return clamp(var, TINY, 1e4)


def features(state: Any, trend: Any, load: Scalar) -> tuple[Scalar, ...]:
    """What the controller sees of a vector, each of order 1."""
    return (
        clamp_min(log(state.r_var) / 3 + 1, -4),
        log(10 * trend.activity + 1e-3),
        clamp(log(state.noise_var / state.p_var) / 3, -4, 4),
        log(10 * state.divergence),
        2 * clamp_max(state.divergence * load, 1.5) - 1,
        trend.turn,
        (trend.noise_misfit - 1) / (trend.noise_misfit + 1),
        (trend.prior_misfit - 1) / (trend.prior_misfit + 1),
        2 / (1 + trend.age * trend.age),
        clamp_max(trend.age / 10, 2.2) - 1,
    )


def crossover(gains: VampSblGains, a: Scalar, r_var: Scalar, p_var: Scalar) -> tuple[Scalar, Scalar, Scalar]:
    """The damped step, the stretch 1 / (1 - a), and the new p_var."""
    step, stretch = sigmoid(2 + 3 * gains.damping), 1 / clamp_min(1 - gains.onsager * a, 0.05)
    return step, stretch, p_var + step * (gains.var * r_var * a / (1 - a) - p_var)


def move_of(p: Entry, r: Entry, x: Entry, stretch: Scalar) -> Entry:
    """From p to (x - a r) / (1 - a)."""
    return r + stretch * (x - r) - p


def cosine(inner: Scalar, length: Scalar, other_length: Scalar) -> Scalar:
    return inner / (length * other_length + 1e-30)


def misfit(seen: Scalar, expected: Scalar) -> Scalar:
    return clamp(seen / expected, 1e-6, 1e6)


def refitted(var: Scalar, misfit: Scalar, rate: Scalar) -> Scalar:
    return bounded(var * exp(clamp_max(rate, 2) * log(misfit)))


def lmmse_scalars(
    p_var: Scalar, noise_var: Scalar, passed: Scalar, spread: Scalar, N: Scalar, rank: Scalar
) -> tuple[Scalar, Scalar]:
    """The factor that makes r unbiased, and r's variance, from `passed` = sum(square d) and `spread` = sum(d)."""
    passed = clamp_min(passed, 1e-30)
    return N / passed, (p_var * (N - rank) + noise_var * spread) / passed


def tempered(gains: VampSblGains, error_var: Scalar) -> Scalar:
    return clamp(gains.temperature * error_var, TINY, 1e8)


def divergence_of(mean_slope: Scalar) -> Scalar:
    return clamp(mean_slope, 1e-3, 0.9)


def rate_of(pace: Scalar, last_pace: Scalar) -> Scalar:
    return clamp_max(pace / (last_pace + 1e-30), SLOWEST_RATE)


def has_settled(mean_change: Scalar, rate: Scalar, state: Any, tolerance: Scalar) -> Scalar:
    """The change of x still to come, as a geometric series, is small against the posterior variance."""
    return mean_change <= tolerance * (1 - rate) * (1 - rate) * state.divergence * state.error_var + TINY


def evidence_line(
    mean_gain: Scalar, mean_power: Scalar, error_var: Scalar, D: Scalar, N: Scalar
) -> tuple[Scalar, Scalar]:
    """The log-odds of a non-zero as offset + slope |r|^2, under the Bernoulli-Gaussian prior that the gains suggest."""
    activity = clamp(mean_gain, 0.1 / N, 0.999)
    snr = mean_power / (activity * error_var)
    return log(activity / (1 - activity)) - D / 2 * log(1 + snr), D / 2 * snr / (1 + snr) / error_var


def chance_of(offset: Scalar, slope: Scalar, r_energy: Entry) -> Entry:
    return sigmoid(offset + slope * r_energy)
