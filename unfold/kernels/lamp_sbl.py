"""`AmpSbl` layers with a learned M-step, as one loop around their dense products."""

from typing import Any, NamedTuple

import numpy as np

from unfold.formulas import amp_sbl as formulas
from unfold.formulas import power_law
from unfold.formulas.power_law import Law, PowerLawGains
from unfold.kernels import m_step, tiles
from unfold.kernels.floats import ZERO, inline, on_floats
from unfold.kernels.numba_tools import REORDERED, kernel, stage
from unfold.kernels.tiles import ITERATIONS, NOISE_VAR, RESIDUAL, SETTLED, UNIT, WHOLE, Answers

STEP, ONSAGER, R_VAR, CUT = range(4)  # a layer's gains; those of `PowerLawGains` follow


class Stack(NamedTuple):
    """Layers on a matrix with unit columns, in the layout of `tiles`. The last layer repeats."""

    A: np.ndarray  # the distinct A_t, of which the first is A itself
    B: np.ndarray
    gram: np.ndarray  # B A as (parts of x, parts of u, N, N), or empty
    which: np.ndarray  # (layers, 2): each one's A_t and B_t
    gains: np.ndarray
    columns: np.ndarray  # 1 for each but the padding, and what takes its x to the user's units
    sizes: np.ndarray  # M, N, and the parts of a number: 1 or 2


@kernel(foreign=(on_floats(formulas), on_floats(power_law), m_step, tiles), fastmath=REORDERED)
def solve(stack: Stack, depth: int, block: int, y: np.ndarray, answers: Answers, first: int, last: int) -> None:
    """Each layer takes a tile in `block`s of vectors, so that its matrices stay in the cache."""
    (_, width, height), L, parts = stack.A.shape, y.shape[1], int(stack.sizes[2])
    T, D, N, M = (
        min(last - first, block * max(1, tiles.ROWS // (block * L))),
        L * parts,
        width // parts,
        height // parts,
    )
    long, short, scratch = (
        tiles.zeros((2, T, D, N), y),
        tiles.zeros((3, T, D, M), y),
        tiles.zeros((1, 1, 4, max(N, T)), y),
    )
    long_rows, short_rows, divergence = long.reshape(2, T * L, -1), short.reshape(3, T * L, -1), scratch[0, 0, 3]
    x, back, own_y, v, fit = long_rows[0], long_rows[1], short_rows[0], short_rows[1], short_rows[2]
    for start in range(first, last, T):
        count = min(T, last - start)
        for t in range(count):
            load(stack, y[start + t], short[0, t], answers.figures, start + t)
        for position in range(depth):
            layer = min(position, len(stack.gains) - 1)
            for low in range(0, count, block):
                high = min(low + block, count)
                rows, gains = slice(low * L, high * L), stack.gains[layer]
                if position:
                    np.dot(x[rows], stack.A[stack.which[layer, 0]], fit[rows])
                for t in range(low, high):
                    energy = _correct(own_y, fit, v, t * L, L, gains[ONSAGER] * divergence[t], position == 0)
                    answers.figures[NOISE_VAR, start + t] = energy / stack.sizes[0]
                np.dot(v[rows], stack.B[stack.which[layer, 1]], back[: (high - low) * L])
                for t in range(low, high):
                    r_var, divergence[t] = _denoise(
                        stack, gains, long[0, t], long[1, t - low], position == 0, scratch[0, 0]
                    )
                    if position == depth - 1:
                        _write(stack, long[0, t], scratch[0, 0, 1], r_var, answers, start + t)
        if answers.x_var.shape[1]:
            np.dot(x[: count * L], stack.A[0], fit[: count * L])
            for t in range(count):
                answers.figures[RESIDUAL, start + t] = _correct(own_y, fit, v, t * L, L, stack.sizes[0], False)
                answers.figures[ITERATIONS, start + t], answers.figures[SETTLED, start + t] = depth, 1


@stage
def load(stack: Stack, y: np.ndarray, channels: np.ndarray, figures: np.ndarray, index: int) -> None:
    """One vector, scaled to the paper's power."""
    parts, energy = len(channels) // len(y), ZERO
    size = tiles.size_of(y)
    for d in range(len(channels)):
        source, target = y[d // parts], channels[d]
        if parts == 1:
            for m in range(len(source)):
                target[m] = source[m] / size
        else:
            for m in range(len(source) // 2):
                target[m] = source[2 * m + d % 2] / size
        for m in range(len(target)):
            energy += target[m] * target[m]
    whole = formulas.PAPER_POWER * stack.sizes[1]
    factor = y.dtype.type(np.sqrt(whole * len(y) / energy) if energy != 0 else 1)
    for d in range(len(channels)):
        for m in range(channels.shape[1]):
            channels[d, m] *= factor
    figures[UNIT, index], figures[WHOLE, index] = size / factor, whole if energy != 0 else 0


@stage
def _correct(y: np.ndarray, fit: np.ndarray, v: np.ndarray, row: int, L: int, keep: Any, first: bool) -> Any:
    """(11) for one vector. Returns the residual's energy."""
    energy = ZERO
    for own in range(row, row + L):
        for m in range(y.shape[1]):
            residual = y[own, m] if first else y[own, m] - fit[own, m]
            v[own, m], energy = residual if first else residual + keep * v[own, m], energy + residual * residual
    return energy / L


@inline
def law_from(stack: Stack, gains: np.ndarray, u: np.ndarray) -> tuple[Law, Any, Any]:
    """From u = B v: the M-step's law, the variance of r, and the factor that takes a sum of r^2 to the law's units."""
    energy, each = ZERO, stack.sizes[2] / np.float32(len(u))
    for d in range(len(u)):
        for n in range(u.shape[1]):
            energy += u[d, n] * u[d, n]
    r_var = formulas.measured_var(gains[R_VAR], gains[STEP] * gains[STEP] * each * energy, stack.sizes[1])
    own = PowerLawGains(gains[4], gains[5], gains[6], gains[7], gains[8], gains[9])
    to_unit_power = np.float32(1 / formulas.PAPER_POWER)
    return power_law.law_of(own, r_var * to_unit_power, np.float32(len(u))), r_var, each * to_unit_power


@inline
def add_step(
    x: np.ndarray, step: Any, u: np.ndarray, first: bool, each: Any, r: np.ndarray, r_energy: np.ndarray
) -> None:
    """(13), with r's energy."""
    for d in range(len(u)):
        for n in range(u.shape[1]):
            r[d, n] = new_r = step * u[d, n] + (ZERO if first else x[d, n])
            r_energy[n] = each * new_r * new_r + (r_energy[n] if d else ZERO)


@stage
def _denoise(stack: Stack, gains: np.ndarray, x: np.ndarray, u: np.ndarray, first: bool, scratch: np.ndarray) -> Any:
    """(13) and (15) for one vector. Returns the variance of r, and sum(eta') / M."""
    (law, r_var, each), N = law_from(stack, gains, u), x.shape[1]
    r_energy, gain, slope = scratch[0, :N], scratch[1], scratch[2]
    add_step(x, gains[STEP], u, first, each, u, r_energy)
    if gains[CUT]:
        _, slopes = m_step.shrink(law, gains[CUT], r_energy, stack.columns[0], gain, slope)
    else:
        _, slopes = m_step.shrink(law, None, r_energy, stack.columns[0], gain, slope)
    for d in range(len(x)):
        for n in range(N):
            x[d, n] = gain[n] * u[d, n]
    return r_var, slopes / stack.sizes[0]


@stage
def _write(stack: Stack, x: np.ndarray, gain: np.ndarray, r_var: Any, answers: Answers, index: int) -> None:
    unit, scale = x.dtype.type(answers.figures[UNIT, index]), stack.columns[1]
    tiles.write_x(x, unit, scale, answers.x[index])
    for x_var in answers.x_var[index]:
        for n in range(len(x_var)):
            x_var[n] = gain[n] * r_var * (unit * scale[n]) * (unit * scale[n])
