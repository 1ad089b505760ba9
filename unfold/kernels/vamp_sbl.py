"""`VampSbl`'s whitening and iterations as one loop over a tile of vectors, in which a finished one makes room at once.

The residual y - Phi p follows p by the same linear step, from y - Phi r and y - Phi x. The first of those is known, as
Phi's rows are orthogonal. So the product in each iteration is Phi x, which also gives the answer's residual.
"""

from typing import Any, NamedTuple

import numpy as np

from unfold.formulas import gains as gain_formulas
from unfold.formulas import power_law
from unfold.formulas import vamp_sbl as formulas
from unfold.formulas.power_law import PowerLawGains
from unfold.formulas.vamp_sbl import VampSblGains
from unfold.kernels import m_step, tiles
from unfold.kernels.floats import ONE, ZERO, inline, on_floats
from unfold.kernels.numba_tools import REORDERED, kernel, stage
from unfold.kernels.tiles import ITERATIONS, NOISE_VAR, RESIDUAL, SETTLED, UNIT, WHOLE, Answers

FORMULAS = on_floats(gain_formulas), on_floats(power_law), on_floats(formulas)
GAINS, FEATURES, CHANGING_FEATURES = 16, 16, 10  # padded; the last feature is 1, for the bias
_FIELDS = ["unit", "age", "step", "stretch", "lift", "p_var", "noise_var", "error_var", "r_var", "divergence", "change"]
_FIELDS += ["pace", "turn", "rate", "noise_misfit", "prior_misfit", "activity"]
VECTOR = {  # the scalars of one vector, in each precision
    np.dtype(real): np.dtype([("index", "i8"), ("done", "i8"), *((name, real) for name in _FIELDS)], align=True)
    for real in ("f4", "f8")
}
X, R, P, MOVE, BACK = range(5)  # a tile's arrays of length N; BACK is r - p
Y, E, PUSH, FIT = range(4)  # and of length M: y, y - Phi p, what Phi^H takes to BACK, and Phi x


class Rotated(NamedTuple):
    """A = U Phi, in the layout of `tiles`."""

    U: np.ndarray  # takes the user's y to Phi's rows
    Phi: np.ndarray
    adjoint: np.ndarray  # its transpose, for small products, which BLAS runs twice as fast untransposed; or empty
    rows: np.ndarray  # each one's energy, measurements, share in the rank, and weight in the power of x
    columns: np.ndarray  # 1 for each but the padding, and what takes its x to the user's units
    sizes: np.ndarray  # N, the rank, their ratio, and the parts of a number: 1 or 2
    rest_row: int  # the one that stands for the rest of y, or -1


class Weights(NamedTuple):
    """Of each layer. The gains are those of `VampSblGains`, then of `PowerLawGains`."""

    starts: np.ndarray  # (layers, GAINS)
    theta: np.ndarray
    inner: np.ndarray  # (layers, FEATURES, hidden)
    outer: np.ndarray  # (layers, hidden, GAINS)


class Task(NamedTuple):
    limit: int  # iterations
    exact: bool
    quiet: int
    tolerance: float
    noise_var: np.ndarray  # none, one, or one for each vector
    constants: np.ndarray  # the features that never change


@kernel(foreign=(*FORMULAS, m_step, tiles), fastmath=REORDERED)
def solve(
    A: Rotated,
    weights: Weights,
    task: Task,
    vectors: np.ndarray,
    y: np.ndarray,
    answers: Answers,
    first: int,
    last: int,
) -> None:
    """`vectors` has a record of `VECTOR` for each place in the tile."""
    T, L, N = len(vectors), y.shape[1], A.columns.shape[1]
    D, hidden = L * len(A.Phi) // N, weights.inner.shape[2]
    long, short = tiles.zeros((5, T, D, N), y), tiles.zeros((4, T, D, A.rows.shape[1]), y)
    long_rows, short_rows = long.reshape(5, T * L, -1), short.reshape(4, T * L, -1)
    features, units = tiles.zeros((1, 1, T, FEATURES), y)[0, 0], tiles.zeros((1, 1, T, hidden), y)[0, 0]
    gains, scratch = tiles.zeros((1, 1, T, GAINS), y)[0, 0], tiles.zeros((1, 3, T, N), y)[0]
    waiting = _rotated(A, y[first:last], answers.figures[UNIT, first:last])

    used, upcoming = 0, first
    while used or upcoming < last:
        for t in range(T):
            if (t >= used or vectors[t].done) and upcoming < last:
                _start(A, task, waiting[upcoming - first], upcoming, answers, vectors[t], long, short, t)
                used, upcoming = max(used, t + 1), upcoming + 1
        used = _close_gaps(vectors, long, short, used)
        if not used:
            break
        layer, rows = min(int(vectors[0].age), len(weights.theta) - 1), used * L  # distinct layers keep in step
        if hidden:
            _features(A, task, vectors[:used], features)
            _tanh(np.dot(features[:used], weights.inner[layer], units[:used]))
            np.dot(units[:used], weights.outer[layer], gains[:used])
        _gains(weights.starts[layer], weights.theta[layer], gains[:used], hidden > 0)
        _linear_stage(A, gains, len(task.noise_var) > 0, vectors[:used], short)
        if len(A.adjoint) and rows > 1:
            np.dot(short_rows[PUSH, :rows], A.adjoint, long_rows[BACK, :rows])
        else:
            np.dot(short_rows[PUSH, :rows], A.Phi.T, long_rows[BACK, :rows])
        _m_step(A, gains, L, vectors[:used], long, scratch)
        _finish(A, task, hidden > 0, vectors[:used], long, scratch, answers)
        if vectors[0].age < task.limit or not task.exact or answers.x_var.shape[1]:
            np.dot(long_rows[X, :rows], A.Phi, short_rows[FIT, :rows])
        for t in range(used):
            if vectors[t].done:
                _record_residual(A, short[Y, t], short[FIT, t], L, answers.figures, vectors[t].index)


@kernel(foreign=(tiles,), fastmath=REORDERED)
def _rotated(A: Rotated, y: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """U^H y as (vectors, D, rows), for each y over its size."""
    (count, L, width), rows = y.shape, A.rows.shape[1]
    scaled, rotated = tiles.zeros((1, count, L, width), y)[0], tiles.zeros((1, count, L, A.U.shape[1]), y)[0]
    for v in range(count):
        sizes[v] = tiles.scale_down(y[v], scaled[v])
    whole, part = scaled.reshape(count * L, width), rotated.reshape(count * L, -1)
    np.dot(whole, A.U, part)
    if A.rest_row >= 0:
        inside = np.dot(part, A.U.T, np.empty_like(whole))
        for row in range(len(whole)):
            outside = ZERO
            for m in range(width):
                outside += (whole[row, m] - inside[row, m]) ** 2
            part[row, A.rest_row] = np.sqrt(outside / max(A.rows[1, A.rest_row], ONE))
    return rotated.reshape(count, -1, rows)


@inline
def _own(gains: np.ndarray) -> VampSblGains:
    return VampSblGains(gains[0], gains[1], gains[2], gains[3], gains[4], gains[5])


@inline
def _law(gains: np.ndarray) -> PowerLawGains:
    return PowerLawGains(gains[6], gains[7], gains[8], gains[9], gains[10], gains[11])


@stage
def _start(
    A: Rotated,
    task: Task,
    y: np.ndarray,
    index: int,
    answers: Answers,
    v: Any,
    long: np.ndarray,
    short: np.ndarray,
    t: int,
) -> None:
    power, figures = ZERO, answers.figures
    for d in range(len(y)):
        for m in range(y.shape[1]):
            power += A.rows[3, m] * y[d, m] * y[d, m]
    size = np.sqrt(power / answers.x.shape[1]) if power != 0 else ONE
    figures[UNIT, index] *= size
    shrink = A.sizes.dtype.type(1 / size)
    for d in range(len(y)):
        for m in range(y.shape[1]):
            short[Y, t, d, m] = short[E, t, d, m] = y[d, m] * shrink
        for n in range(long.shape[3]):
            long[X, t, d, n] = long[R, t, d, n] = long[P, t, d, n] = long[MOVE, t, d, n] = 0
    noise_var = formulas.START_NOISE * A.sizes[2]
    if len(task.noise_var):
        noise_var = task.noise_var[min(index, len(task.noise_var) - 1)] / figures[UNIT, index] / figures[UNIT, index]
    v.index, v.done, v.unit, v.noise_var = index, 0, figures[UNIT, index], formulas.bounded(noise_var)
    v.r_var = v.error_var = v.p_var = v.noise_misfit = v.prior_misfit = 1
    v.divergence = v.activity = formulas.START_ACTIVITY
    v.pace = v.turn = v.age = v.step = v.stretch = 0


@stage
def _close_gaps(vectors: np.ndarray, long: np.ndarray, short: np.ndarray, used: int) -> int:
    """Move the last vectors into the places of finished ones. Returns how many are left."""
    for t in range(used - 1, -1, -1):
        if vectors[t].done:
            used -= 1
            if t < used:
                vectors[t] = vectors[used]
                for arrays in (long, short):
                    for field in range(len(arrays)):
                        for d in range(arrays.shape[2]):
                            for n in range(arrays.shape[3]):
                                arrays[field, t, d, n] = arrays[field, used, d, n]
    return used


@stage
def _features(A: Rotated, task: Task, vectors: np.ndarray, features: np.ndarray) -> None:
    for t in range(len(vectors)):
        v = vectors[t]
        if v.age < task.quiet:
            v.noise_var = formulas.QUIET_NOISE * A.sizes[2]
        for k, feature in enumerate(formulas.features(v, v, A.sizes[2])):
            features[t, k] = feature
        for k in range(FEATURES - CHANGING_FEATURES):
            features[t, CHANGING_FEATURES + k] = task.constants[k]


@stage
def _tanh(units: np.ndarray) -> None:
    for t in range(len(units)):
        for k in range(units.shape[1]):
            units[t, k] = gain_formulas.squashed(units[t, k])


@stage
def _gains(starts: np.ndarray, theta: np.ndarray, offsets: np.ndarray, controlled: bool) -> None:
    for t in range(len(offsets)):
        for k in range(len(theta)):
            own = gain_formulas.controlled(theta[k], offsets[t, k]) if controlled else theta[k]
            offsets[t, k] = gain_formulas.gain_from(starts[k], own)


@stage
def _linear_stage(A: Rotated, gains: np.ndarray, noise_known: bool, vectors: np.ndarray, short: np.ndarray) -> None:
    """The crossover's scalars, the residual of the new p, the variances that it asks for, and the LMMSE step.

    Each is a loop of its own, so that the processor works on several vectors at once.
    """
    squares, in_rank = A.rows[0], A.rows[2]
    for t, v in enumerate(vectors):
        if v.age > 0:
            v.step, v.stretch, v.p_var = formulas.crossover(_own(gains[t]), v.divergence, v.r_var, v.p_var)
    for t, v in enumerate(vectors):
        if v.age > 0:
            _follow_residual(A, v, short, t)
    for t, v in enumerate(vectors):
        if v.age > 0:
            v.p_var = formulas.refitted(v.p_var, v.prior_misfit, _own(gains[t]).prior_rate)
            if not noise_known:
                v.noise_var = formulas.refitted(v.noise_var, v.noise_misfit, _own(gains[t]).noise_rate)
    for t, v in enumerate(vectors):
        ridge, passed, spread = v.noise_var / v.p_var, ZERO, ZERO
        for d in range(short.shape[2]):
            e, push, passed, spread = short[E, t, d], short[PUSH, t, d], ZERO, ZERO
            for m in range(len(e)):
                share = in_rank[m] / (squares[m] + ridge)
                push[m], passed, spread = share * e[m], passed + share * squares[m], spread + share
        v.lift, v.error_var = formulas.lmmse_scalars(v.p_var, v.noise_var, passed, spread, A.sizes[0], A.sizes[1])
        v.r_var = formulas.tempered(_own(gains[t]), v.error_var)


@inline
def _follow_residual(A: Rotated, v: Any, short: np.ndarray, t: int) -> None:
    squares, measurements, parts = A.rows[0], A.rows[1], A.sizes[3]
    step, stretch, lift, p_var, noise_var = v.step, v.stretch, v.lift, v.p_var, v.noise_var
    noise_seen = noise_expected = prior_seen = prior_expected = ZERO
    for d in range(short.shape[2]):
        y, e, push, fit = short[Y, t, d], short[E, t, d], short[PUSH, t, d], short[FIT, t, d]
        for m in range(len(e)):
            residual = e[m] + step * formulas.move_of(e[m], e[m] - lift * squares[m] * push[m], y[m] - fit[m], stretch)
            precision = ONE / (noise_var + p_var * squares[m])
            e[m], seen = residual, (precision * residual) * (precision * residual)
            noise_seen += measurements[m] * seen
            noise_expected += measurements[m] * precision
            prior_seen += squares[m] * seen
            prior_expected += squares[m] * precision
    v.noise_misfit = formulas.misfit(parts * noise_seen, noise_expected)
    v.prior_misfit = formulas.misfit(parts * prior_seen, prior_expected)


@stage
def _m_step(A: Rotated, gains: np.ndarray, L: int, vectors: np.ndarray, long: np.ndarray, scratch: np.ndarray) -> None:
    """The new p, r and x."""
    (D, width), N, each = long.shape[2:], A.sizes[0], A.sizes.dtype.type(1 / L)
    for t, v in enumerate(vectors):
        law = power_law.law_of(_law(gains[t]), v.r_var, np.float32(D))
        r_energy, gain, slope, step, stretch, lift = (
            scratch[0, t],
            scratch[1, t],
            scratch[2, t],
            v.step,
            v.stretch,
            v.lift,
        )
        pace = inner = change = ZERO
        for d in range(D):
            x, r, p, last, back = long[X, t, d], long[R, t, d], long[P, t, d], long[MOVE, t, d], long[BACK, t, d]
            for n in range(width):
                move = formulas.move_of(p[n], r[n], x[n], stretch)
                pace, inner, new_p = pace + move * move, inner + move * last[n], p[n] + step * move
                new_r = new_p + lift * back[n]
                p[n], r[n], last[n], r_energy[n] = (
                    new_p,
                    new_r,
                    move,
                    each * new_r * new_r + (r_energy[n] if d else ZERO),
                )
        gains_sum, slopes = m_step.shrink(law, None, r_energy, A.columns[0], gain, slope)
        for d in range(D):
            x, r = long[X, t, d], long[R, t, d]
            for n in range(width):
                new_x = gain[n] * r[n]
                change, x[n] = change + (new_x - x[n]) * (new_x - x[n]), new_x
        pace = np.sqrt(each * pace)
        v.turn, v.rate, v.pace = formulas.cosine(each * inner, pace, v.pace), formulas.rate_of(pace, v.pace), pace
        v.activity, v.divergence, v.change = gains_sum / N, formulas.divergence_of(slopes / N), each * change / N
        v.age += 1


@stage
def _finish(
    A: Rotated,
    task: Task,
    has_trend: bool,
    vectors: np.ndarray,
    long: np.ndarray,
    scratch: np.ndarray,
    answers: Answers,
) -> None:
    """Write out the vectors that are done."""
    for t, v in enumerate(vectors):
        rate = v.rate if has_trend else np.float32(formulas.SLOWEST_RATE)
        settled = v.age > task.quiet and formulas.has_settled(v.change, rate, v, np.float32(task.tolerance))
        if v.age >= task.limit or (settled and not task.exact):
            v.done, figures = 1, answers.figures
            figures[ITERATIONS, v.index], figures[NOISE_VAR, v.index] = v.age, v.noise_var
            figures[SETTLED, v.index] = settled or task.exact
            tiles.write_x(long[X, t], v.unit, A.columns[1], answers.x[v.index])
            _write_posterior(A, v, long.shape[2], scratch, t, answers.x_var[v.index], answers.nonzero[v.index])


@stage
def _write_posterior(
    A: Rotated, v: Any, D: int, scratch: np.ndarray, t: int, x_var: np.ndarray, nonzero: np.ndarray
) -> None:
    r_energy, gain, slope, N, power = scratch[0, t], scratch[1, t], scratch[2, t], A.sizes[0], ZERO
    for n in range(len(gain) if len(x_var) else 0):
        power += gain[n] * r_energy[n]
    offset, steepness = formulas.evidence_line(v.activity, power / N, v.error_var, np.float32(D), N)
    error_var, unit = v.error_var, v.unit
    for copy in range(len(x_var)):
        for n in range(x_var.shape[1]):
            x_var[copy, n] = slope[n] * error_var * (unit * A.columns[1, n]) * (unit * A.columns[1, n])
            nonzero[copy, n] = formulas.chance_of(offset, steepness, r_energy[n])


@stage
def _record_residual(A: Rotated, y: np.ndarray, fit: np.ndarray, L: int, figures: np.ndarray, index: int) -> None:
    residual = whole = ZERO
    for d in range(len(y)):
        for m in range(y.shape[1]):
            residual += A.rows[1, m] * (y[d, m] - fit[d, m]) * (y[d, m] - fit[d, m])
            whole += A.rows[1, m] * y[d, m] * y[d, m]
    figures[RESIDUAL, index], figures[WHOLE, index] = residual / L, whole / L
