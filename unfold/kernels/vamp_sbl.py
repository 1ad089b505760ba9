"""`VampSbl`'s whitening and iterations as one loop over a tile, in which a finished vector makes room at once."""

from typing import Any, NamedTuple

import numpy as np

from unfold.formulas import vamp_sbl as formulas
from unfold.kernels import m_step, tiles
from unfold.kernels import vamp_sbl_steps as steps
from unfold.kernels.floats import ONE, ZERO
from unfold.kernels.numba_tools import REORDERED, kernel, stage
from unfold.kernels.tiles import ITERATIONS, NOISE_VAR, RESIDUAL, SETTLED, UNIT, WHOLE, Answers
from unfold.kernels.vamp_sbl_steps import BACK, FEATURES, FIT, GAINS, MOVE, PUSH, E, P, R, Rotated, Task, X, Y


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
            steps.fill_features(A, task, vectors[:used], features)
            steps.squash(np.dot(features[:used], weights.inner[layer], units[:used]))
            np.dot(units[:used], weights.outer[layer], gains[:used])
        steps.fill_gains(weights.starts[layer], weights.theta[layer], gains[:used], hidden > 0)
        steps.linear_stage(A, gains, len(task.noise_var) > 0, vectors[:used], short)
        if len(A.adjoint) and rows > 1:
            np.dot(short_rows[PUSH, :rows], A.adjoint, long_rows[BACK, :rows])
        else:
            np.dot(short_rows[PUSH, :rows], A.Phi.T, long_rows[BACK, :rows])
        steps.denoise(A, gains, L, vectors[:used], long, scratch)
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
