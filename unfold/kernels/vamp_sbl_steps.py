"""The steps of a `VampSbl` iteration. Each is a loop over a tile, so that the processor overlaps several vectors."""

from typing import Any, NamedTuple

import numpy as np

from unfold.formulas import gains as gain_formulas
from unfold.formulas import power_law
from unfold.formulas import vamp_sbl as formulas
from unfold.formulas.power_law import PowerLawGains
from unfold.formulas.vamp_sbl import VampSblGains
from unfold.kernels import m_step
from unfold.kernels.floats import ONE, ZERO, inline, on_floats
from unfold.kernels.numba_tools import stage

FORMULAS = on_floats(gain_formulas), on_floats(power_law), on_floats(formulas)
GAINS, FEATURES, CHANGING_FEATURES = 16, 16, 10  # padded; the last feature is 1, for the bias
_FIELDS = ["unit", "age", "lift", "p_var", "noise_var", "error_var", "r_var", "divergence", "change"]
_FIELDS += ["pace", "turn", "rate", "noise_misfit", "prior_misfit", "activity"]
VECTOR = {  # the scalars of one vector, in each precision
    np.dtype(real): np.dtype([("index", "i8"), ("done", "i8"), *((name, real) for name in _FIELDS)], align=True)
    for real in ("f4", "f8")
}
X, R, P, MOVE = range(4)  # a tile's arrays of length N
Y, FIT, PUSH = range(3)  # and of length M: y, Phi p, and what Phi^H takes to (r - p) / lift


class Rotated(NamedTuple):
    """A = U Phi, in the layout of `tiles`."""

    U: np.ndarray  # takes the user's y to Phi's rows
    Phi: np.ndarray
    adjoint: np.ndarray  # its transpose, for small products, which BLAS runs twice as fast untransposed; or empty
    rows: np.ndarray  # each one's energy, measurements, share in the rank, and weight in the power of x
    columns: np.ndarray  # 1 for each but the padding, and what takes its x to the user's units
    sizes: np.ndarray  # N, the rank, their ratio, and the parts of a number: 1 or 2
    rest_row: int  # the one that stands for the rest of y, or -1


class Task(NamedTuple):
    limit: int  # iterations
    exact: bool
    quiet: int
    tolerance: float
    noise_var: np.ndarray  # none, one, or one for each vector
    constants: np.ndarray  # the features that never change


@inline
def _own(gains: np.ndarray) -> VampSblGains:
    return VampSblGains(gains[0], gains[1], gains[2], gains[3], gains[4], gains[5])


@inline
def _law(gains: np.ndarray) -> PowerLawGains:
    return PowerLawGains(gains[6], gains[7], gains[8], gains[9], gains[10], gains[11])


@stage
def fill_features(A: Rotated, task: Task, vectors: np.ndarray, features: np.ndarray) -> None:
    for t in range(len(vectors)):
        v = vectors[t]
        if v.age < task.quiet:
            v.noise_var = formulas.QUIET_NOISE * A.sizes[2]
        for k, feature in enumerate(formulas.features(v, v, A.sizes[2])):
            features[t, k] = feature
        for k in range(FEATURES - CHANGING_FEATURES):
            features[t, CHANGING_FEATURES + k] = task.constants[k]


@stage
def squash(units: np.ndarray) -> None:
    for t in range(len(units)):
        for k in range(units.shape[1]):
            units[t, k] = gain_formulas.squashed(units[t, k])


@stage
def fill_gains(starts: np.ndarray, theta: np.ndarray, offsets: np.ndarray, controlled: bool) -> None:
    for t in range(len(offsets)):
        for k in range(len(theta)):
            own = gain_formulas.controlled(theta[k], offsets[t, k]) if controlled else theta[k]
            offsets[t, k] = gain_formulas.gain_from(starts[k], own)


@stage
def crossover(gains: np.ndarray, L: int, vectors: np.ndarray, long: np.ndarray) -> None:
    """The new p and its variance, and the trend."""
    each = gains.dtype.type(1 / L)
    for t, v in enumerate(vectors):
        if v.done:
            continue
        step, stretch, v.p_var = formulas.crossover(_own(gains[t]), v.divergence, v.r_var, v.p_var)
        pace = inner = ZERO
        for d in range(long.shape[2]):
            x, r, p, last = long[X, t, d], long[R, t, d], long[P, t, d], long[MOVE, t, d]
            for n in range(len(x)):
                move = formulas.move_of(p[n], r[n], x[n], stretch)
                pace, inner, p[n], last[n] = pace + move * move, inner + move * last[n], p[n] + step * move, move
        pace = np.sqrt(each * pace)
        v.turn, v.rate, v.pace = formulas.cosine(each * inner, pace, v.pace), formulas.rate_of(pace, v.pace), pace


@stage
def linear_stage(A: Rotated, gains: np.ndarray, noise_known: bool, vectors: np.ndarray, short: np.ndarray) -> None:
    """The variances that the residual asks for, and the LMMSE step up to its product."""
    squares, in_rank = A.rows[0], A.rows[2]
    for t, v in enumerate(vectors):
        if v.age > 0:
            v.noise_misfit, v.prior_misfit = _misfits(A, v.p_var, v.noise_var, short[Y, t], short[FIT, t])
    for t, v in enumerate(vectors):
        if v.age > 0:
            v.p_var = formulas.refitted(v.p_var, v.prior_misfit, _own(gains[t]).prior_rate)
            if not noise_known:
                v.noise_var = formulas.refitted(v.noise_var, v.noise_misfit, _own(gains[t]).noise_rate)
    for t, v in enumerate(vectors):
        ridge, passed, spread = v.noise_var / v.p_var, ZERO, ZERO
        for d in range(short.shape[2]):
            y, fit, push, passed, spread = short[Y, t, d], short[FIT, t, d], short[PUSH, t, d], ZERO, ZERO
            for m in range(len(y)):
                share = in_rank[m] / (squares[m] + ridge)
                push[m], passed, spread = share * (y[m] - fit[m]), passed + share * squares[m], spread + share
        v.lift, v.error_var = formulas.lmmse_scalars(v.p_var, v.noise_var, passed, spread, A.sizes[0], A.sizes[1])
        v.r_var = formulas.tempered(_own(gains[t]), v.error_var)


@inline
def _misfits(A: Rotated, p_var: Any, noise_var: Any, y: np.ndarray, fit: np.ndarray) -> tuple[Any, Any]:
    squares, measurements, parts = A.rows[0], A.rows[1], A.sizes[3]
    noise_seen = noise_expected = prior_seen = prior_expected = ZERO
    for d in range(len(y)):
        for m in range(len(squares)):
            precision = ONE / (noise_var + p_var * squares[m])
            seen = (precision * (y[d, m] - fit[d, m])) * (precision * (y[d, m] - fit[d, m]))
            noise_seen += measurements[m] * seen
            noise_expected += measurements[m] * precision
            prior_seen += squares[m] * seen
            prior_expected += squares[m] * precision
    return formulas.misfit(parts * noise_seen, noise_expected), formulas.misfit(parts * prior_seen, prior_expected)


@stage
def denoise(A: Rotated, gains: np.ndarray, L: int, vectors: np.ndarray, long: np.ndarray, scratch: np.ndarray) -> None:
    """r from the product, and the new x. `scratch` keeps each vector's |r|^2, gains and slopes."""
    D, N, each = long.shape[2], A.sizes[0], gains.dtype.type(1 / L)
    for t, v in enumerate(vectors):
        law = power_law.law_of(_law(gains[t]), v.r_var, np.float32(D))
        r_energy, gain, slope, lift, change = scratch[0, t], scratch[1, t], scratch[2, t], v.lift, ZERO
        for d in range(D):
            r, p = long[R, t, d], long[P, t, d]
            for n in range(len(r)):
                r[n] = new_r = p[n] + lift * r[n]
                r_energy[n] = each * new_r * new_r + (r_energy[n] if d else ZERO)
        gains_sum, slopes = m_step.shrink(law, None, r_energy, A.columns[0], gain, slope)
        for d in range(D):
            x, r = long[X, t, d], long[R, t, d]
            for n in range(len(x)):
                new_x = gain[n] * r[n]
                change, x[n] = change + (new_x - x[n]) * (new_x - x[n]), new_x
        v.activity, v.divergence, v.change = gains_sum / N, formulas.divergence_of(slopes / N), each * change / N
        v.age += 1
