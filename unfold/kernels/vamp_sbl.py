"""`VampSbl`'s whitening and iterations as one loop over a tile, in which a finished vector makes room at once."""

from typing import Any, NamedTuple

import numba
import numpy as np

from unfold.formulas import vamp_sbl as formulas
from unfold.kernels import m_step, tiles
from unfold.kernels import vamp_sbl_steps as steps
from unfold.kernels.floats import ONE, ZERO
from unfold.kernels.numba_tools import REORDERED, kernel, stage
from unfold.kernels.tiles import ITERATIONS, NOISE_VAR, RESIDUAL, SETTLED, UNIT, WHOLE, Answers
from unfold.kernels.vamp_sbl_steps import FEATURES, FIT, GAINS, MOVE, PUSH, P, R, Rotated, Task, X, Y


class Weights(NamedTuple):
    """Of each layer. The gains are those of `VampSblGains`, then of `PowerLawGains`."""

    starts: np.ndarray  # (layers, GAINS)
    theta: np.ndarray
    inner: np.ndarray  # (layers, FEATURES, hidden)
    outer: np.ndarray  # (layers, hidden, GAINS)


@kernel(foreign=(*steps.FORMULAS, m_step, steps, tiles), fastmath=REORDERED)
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
    """`vectors` has a record of `steps.VECTOR` for each place in the tile."""
    if first == last:
        return
    T, L, N = len(vectors), y.shape[1], A.columns.shape[1]
    D, hidden = L * len(A.Phi) // N, weights.inner.shape[2]
    long, short = tiles.zeros((4, T, D, N), y), tiles.zeros((3, T, D, A.rows.shape[1]), y)
    long_rows, short_rows = long.reshape(4, T * L, -1), short.reshape(3, T * L, -1)
    features, units = tiles.zeros((1, 1, T, FEATURES), y)[0, 0], tiles.zeros((1, 1, T, hidden), y)[0, 0]
    gains, scratch = tiles.zeros((1, T + 1, 1, GAINS), y), tiles.zeros((1, 3, T, N), y)[0]
    gain_rows, waiting = gains.reshape(T + 1, GAINS), _rotated(A, y[first:last], answers.figures[UNIT, first:last])

    used, upcoming = 0, first
    while True:
        for t in range(T):
            if (t >= used or vectors[t].done) and upcoming < last:
                _start(A, task, waiting[upcoming - first], upcoming, answers, vectors[t], long, short, t)
                if upcoming == first or len(task.noise_var):  # or else all start with the same gains
                    _control(A, weights, task, vectors[t : t + 1], features, units, gain_rows[T:])
                _copy(gains, t, T)
                used, upcoming = max(used, t + 1), upcoming + 1
        used = _close_gaps(vectors, (long, short, gains), used)
        if not used:
            return
        tile, rows = vectors[:used], used * L
        steps.linear_stage(A, gain_rows, len(task.noise_var) > 0, tile, short)
        if len(A.adjoint) and rows > 1:
            np.dot(short_rows[PUSH, :rows], A.adjoint, long_rows[R, :rows])
        else:
            np.dot(short_rows[PUSH, :rows], A.Phi.T, long_rows[R, :rows])
        steps.denoise(A, gain_rows, L, tile, long, scratch)
        _finish(A, task, hidden > 0, tile, long, scratch, answers)
        if task.exact and tile[0].done and not answers.x_var.shape[1]:
            continue
        _control(A, weights, task, tile, features, units, gain_rows)
        steps.crossover(gain_rows, L, tile, long)
        np.dot(long_rows[P, :rows], A.Phi, short_rows[FIT, :rows])
        for t in range(used):
            if tile[t].done:
                _record_residual(A, short[Y, t], short[FIT, t], L, answers.figures, tile[t].index)


@numba.njit(error_model="numpy")
def _control(
    A: Rotated, weights: Weights, task: Task, tile: np.ndarray, features: Any, units: Any, gains: np.ndarray
) -> None:
    """The gains for the next iteration. Layers that differ keep their vectors in step."""
    layer, count, controlled = min(int(tile[0].age), len(weights.theta) - 1), len(tile), units.shape[1] > 0
    if controlled:
        steps.fill_features(A, task, tile, features)
        steps.squash(np.dot(features[:count], weights.inner[layer], units[:count]))
        np.dot(units[:count], weights.outer[layer], gains[:count])
    steps.fill_gains(weights.starts[layer], weights.theta[layer], gains[:count], controlled)


@kernel(foreign=(tiles,), fastmath=REORDERED)
def _rotated(A: Rotated, y: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """U^H y as (vectors, D, rows), for each y over its size."""
    (count, L, width), rows = y.shape, A.rows.shape[1]
    scaled, rotated = tiles.zeros((1, count, L, width), y)[0], tiles.zeros((1, count, L, A.U.shape[1]), y)[0]
    _scale_down(y, sizes, scaled)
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


@stage
def _scale_down(y: np.ndarray, sizes: np.ndarray, scaled: np.ndarray) -> None:
    for v in range(len(y)):
        sizes[v] = size = tiles.size_of(y[v])
        for snapshot in range(y.shape[1]):
            for m in range(y.shape[2]):
                scaled[v, snapshot, m] = y[v, snapshot, m] / size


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
            short[Y, t, d, m], short[FIT, t, d, m] = y[d, m] * shrink, 0
        for n in range(long.shape[3]):
            long[X, t, d, n] = long[P, t, d, n] = long[MOVE, t, d, n] = 0
    noise_var = (formulas.QUIET_NOISE if task.quiet else formulas.START_NOISE) * A.sizes[2]
    if len(task.noise_var):
        noise_var = task.noise_var[min(index, len(task.noise_var) - 1)] / figures[UNIT, index] / figures[UNIT, index]
    v.index, v.done, v.unit, v.noise_var = index, 0, figures[UNIT, index], formulas.bounded(noise_var)
    v.r_var = v.error_var = v.p_var = v.noise_misfit = v.prior_misfit = 1
    v.divergence = v.activity = formulas.START_ACTIVITY
    v.pace = v.turn = v.age = v.rate = 0


@stage
def _close_gaps(vectors: np.ndarray, arrays: tuple, used: int) -> int:
    """Move the last vectors into the places of finished ones. Returns how many are left."""
    for t in range(used - 1, -1, -1):
        if vectors[t].done:
            used -= 1
            if t < used:
                vectors[t] = vectors[used]
                for array in arrays:
                    _copy(array, t, used)
    return used


@stage
def _copy(array: np.ndarray, target: int, source: int) -> None:
    for field in range(len(array)):
        for d in range(array.shape[2]):
            for n in range(array.shape[3]):
                array[field, target, d, n] = array[field, source, d, n]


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
    """Write out the vectors that are done. Their x replaces p, so that the next product gives its residual."""
    for t, v in enumerate(vectors):
        rate = v.rate if has_trend else np.float32(formulas.SLOWEST_RATE)
        settled = v.age > task.quiet and formulas.has_settled(v.change, rate, v, np.float32(task.tolerance))
        if v.age >= task.limit or (settled and not task.exact):
            v.done, figures = 1, answers.figures
            figures[ITERATIONS, v.index], figures[NOISE_VAR, v.index] = v.age, v.noise_var
            figures[SETTLED, v.index] = settled or task.exact
            tiles.write_x(long[X, t], v.unit, A.columns[1], answers.x[v.index])
            _write_posterior(A, v, long.shape[2], scratch, t, answers.x_var[v.index], answers.nonzero[v.index])
            for d in range(long.shape[2]):
                for n in range(long.shape[3]):
                    long[P, t, d, n] = long[X, t, d, n]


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
