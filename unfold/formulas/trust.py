"""The tests that an answer must pass, from sums over its entries. A `share` is relative to ||x||^2.

There are M measurements and N unknowns, and `count` is the expected number of non-zeros.
"""

from torch import clamp_max, clamp_min, log, minimum

from unfold.formulas import Entry, Scalar

NOISE_SLACK = 2.0  # the factor by which a given noise variance may be off
CONTRADICTION = 10.0  # nats against it, beyond that factor
RESOLUTION = 1e-6  # the share of y's energy that a settled solver may leave unexplained
GROSS, MOST_ERROR = 0.1, 0.25  # shares: a gross error, and the largest expected one that is `ok`
DOUBT = 0.012  # the share that may hang on the support before a vector is in doubt
STRONG = 1000.0  # |x|^2 / x_var


def explains(residual: Scalar, whole: Scalar) -> Scalar:
    """Whether the residual's energy is not far above that of y itself."""
    return residual <= 2 * whole + 1e-10


def contradicts_noise(residual: Scalar, whole: Scalar, noise_var: Scalar, M: Scalar, D: Scalar) -> Scalar:
    """Whether the residual is too large to be the given noise, or y too small to hold it, by Chernoff's bound.

    A small residual alone proves nothing, as many solvers fit part of the noise.
    """
    excess = clamp_min(residual / (NOISE_SLACK * M * noise_var + RESOLUTION * whole), 1)
    ratio = excess * clamp_max(NOISE_SLACK * whole / (M * noise_var), 1)
    return D / 2 * M * (ratio - 1 - log(ratio)) > CONTRADICTION


def doubt_of(x_energy: Entry, x_var: Entry, chance: Entry) -> Entry:
    """The error that knowing the support would remove: p (1 - p) |m|^2 if x is m with probability p, or else 0."""
    return minimum(x_energy * (1 / clamp_min(chance, 1e-20) - 1), x_var)


def oracle_error(noise_var: Scalar, x_var: Entry, chance: Entry) -> Entry:
    return minimum(chance * noise_var, x_var)


def stake(x_share: Entry, chance: Entry) -> Entry:
    """The share |m|^2 that an entry's doubt is about. The doubt's spread is the root of their summed products."""
    return clamp_max(x_share / clamp_min(chance * chance, 1e-36), 2 * GROSS)


def risky(doubt: Scalar, spread: Scalar, oracle: Scalar) -> Scalar:
    """Whether the error may well be gross: above a tenth of x, and ten times an oracle's."""
    return doubt + 4 * spread > clamp_min(10 * oracle, GROSS)


def crowded(count: Scalar, M: Scalar) -> Scalar:
    return count > M / 4


def noise_may_be_signal(doubt: Scalar, count: Scalar, M: Scalar, N: Scalar, rank: Scalar) -> Scalar:
    """Beside a crowded support, unless A is tall, little doubt is too much. One as large as y leaves no check."""
    return ((M < 1.5 * N) & crowded(count, M) & (doubt > GROSS / 12)) | ((rank == N) & (count > 0.95 * M))


def is_strong(x_energy: Entry, x_var: Entry) -> Entry:
    return x_energy > STRONG * x_var


def has_room(count: Scalar, easy_count: Scalar, noise_var: Scalar, M: Scalar, N: Scalar) -> Scalar:
    """For more non-zeros. Beside many strong ones the solvers expect more, and miss only those 45 dB weaker."""
    return (count < easy_count) | ((noise_var * M / N < 3e-5) & ~crowded(count, M))


def may_hide_some(strong_share: Scalar, residual: Scalar, N: Scalar) -> Scalar:
    """Whether strong entries make up 99% of x, and leave a residual in which weak ones could hide."""
    return (strong_share > 0.99) & (residual > 1e-13 * N)
