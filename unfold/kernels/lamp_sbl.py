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
X, U = range(2)  # a tile's arrays of length N: x, and B v
Y, FIT, V = range(3)  # and of length M: y, A_t x and v


class Stack(NamedTuple):
    """Layers on a matrix with unit columns, in the layout of `tiles`. The last layer repeats."""

    A: np.ndarray  # the distinct A_t, of which the first is A itself
    B: np.ndarray
    gram: np.ndarray  # B A as (parts of x, parts of u, N, N), or empty
    which: np.ndarray  # (layers, 2): each one's A_t and B_t
    gains: np.ndarray
    columns: np.ndarray  # 1 for each but the padding, and what takes its x to the user's units
    sizes: np.ndarray  # M, N, and the parts of a number: 1 or 2


class Block(NamedTuple):
    """The vectors from `low` to `high` of the tile that begins at `start`, in the first or last layer or neither."""

    start: int
    low: int
    high: int
    first: bool
    last: bool


@kernel(foreign=(on_floats(formulas), on_floats(power_law), m_step, tiles), fastmath=REORDERED)
def solve(stack: Stack, depth: int, block: int, y: np.ndarray, answers: Answers, first: int, last: int) -> None:
    """Each layer takes a tile in `block`s of vectors, so that its matrices stay in the cache."""
    if first == last:
        return
    (_, width, height), L, parts = stack.A.shape, y.shape[1], int(stack.sizes[2])
    T, D = min(last - first, block * max(1, tiles.ROWS // (block * L))), L * parts
    long, short = tiles.zeros((2, T, D, width // parts), y), tiles.zeros((3, T, D, height // parts), y)
    long_rows, short_rows = long.reshape(2, T * L, -1), short.reshape(3, T * L, -1)
    scratch = tiles.zeros((1, 1, 4, max(width, T)), y)[0, 0]
    for start in range(first, last, T):
        count = min(T, last - start)
        load(stack, y, short[Y], answers.figures, start, count)
        for position in range(depth):
            layer = min(position, len(stack.gains) - 1)
            for low in range(0, count, block):
                some = Block(start, low, min(low + block, count), position == 0, position == depth - 1)
                rows = slice(some.low * L, some.high * L)
                if position:
                    np.dot(long_rows[X, rows], stack.A[stack.which[layer, 0]], short_rows[FIT, rows])
                _correct(stack, stack.gains[layer, ONSAGER], some, short, scratch[3], answers.figures[NOISE_VAR])
                np.dot(short_rows[V, rows], stack.B[stack.which[layer, 1]], long_rows[U, : (some.high - low) * L])
                _denoise(stack, stack.gains[layer], some, long, scratch, answers)
        if answers.x_var.shape[1]:
            np.dot(long_rows[X, : count * L], stack.A[0], short_rows[FIT, : count * L])
            every = Block(start, 0, count, False, True)
            _correct(stack, stack.gains[0, ONSAGER], every, short, scratch[3], answers.figures[RESIDUAL])
    for index in range(first, last):
        figures = answers.figures[:, index]
        figures[ITERATIONS], figures[SETTLED], figures[NOISE_VAR] = depth, 1, figures[NOISE_VAR] / stack.sizes[0]


@stage
def load(stack: Stack, y: np.ndarray, tile: np.ndarray, figures: np.ndarray, start: int, count: int) -> None:
    """So many vectors from `start` on, each scaled to the paper's power."""
    parts, whole = int(stack.sizes[2]), formulas.PAPER_POWER * stack.sizes[1]
    for t in range(count):
        size, channels, energy = tiles.size_of(y[start + t]), tile[t], ZERO
        for d in range(len(channels)):
            source, target = y[start + t, d // parts], channels[d]
            if parts == 1:
                for m in range(len(source)):
                    target[m] = source[m] / size
            else:
                for m in range(len(source) // 2):
                    target[m] = source[2 * m + d % 2] / size
            for m in range(len(target)):
                energy += target[m] * target[m]
        factor = y.dtype.type(np.sqrt(whole * y.shape[1] / energy) if energy != 0 else 1)
        for d in range(len(channels)):
            for m in range(channels.shape[1]):
                channels[d, m] *= factor
        figures[UNIT, start + t], figures[WHOLE, start + t] = size / factor, whole if energy != 0 else 0


@stage
def _correct(stack: Stack, onsager: Any, some: Block, short: np.ndarray, divergence: np.ndarray, energies: Any) -> None:
    """(11), and the energy of each residual."""
    for t in range(some.low, some.high):
        energy, keep = ZERO, onsager * divergence[t]
        for d in range(short.shape[2]):
            y, fit, v = short[Y, t, d], short[FIT, t, d], short[V, t, d]
            for m in range(len(y)):
                residual = y[m] if some.first else y[m] - fit[m]
                v[m], energy = residual if some.first else residual + keep * v[m], energy + residual * residual
        energies[some.start + t] = energy * stack.sizes[2] / short.shape[2]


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
def add_step(x: np.ndarray, step: Any, u: np.ndarray, first: bool, each: Any, r_energy: np.ndarray) -> None:
    """(13): x becomes r."""
    for d in range(len(u)):
        for n in range(u.shape[1]):
            x[d, n] = r = step * u[d, n] + (ZERO if first else x[d, n])
            r_energy[n] = each * r * r + (r_energy[n] if d else ZERO)


@stage
def _denoise(stack: Stack, gains: np.ndarray, some: Block, long: np.ndarray, scratch: Any, answers: Answers) -> None:
    """(13) and (15). The last layer's vectors are written out."""
    live, scale, N = stack.columns[0], stack.columns[1], long.shape[3]
    r_energy, gain, slope, divergence = scratch[0, :N], scratch[1], scratch[2], scratch[3]
    for t in range(some.low, some.high):
        x, u, index = long[X, t], long[U, t - some.low], some.start + t
        law, r_var, each = law_from(stack, gains, u)
        add_step(x, gains[STEP], u, some.first, each, r_energy)
        if gains[CUT]:
            divergence[t] = m_step.shrink(law, gains[CUT], r_energy, live, gain, slope)[1] / stack.sizes[0]
        else:
            divergence[t] = m_step.shrink(law, None, r_energy, live, gain, slope)[1] / stack.sizes[0]
        for d in range(len(x)):
            for n in range(N):
                x[d, n] *= gain[n]
        if some.last:
            unit = x.dtype.type(answers.figures[UNIT, index])
            tiles.write_x(x, unit, scale, answers.x[index])
            for copy in range(answers.x_var.shape[1]):
                x_var = answers.x_var[index, copy]
                for n in range(len(x_var)):
                    x_var[n] = gain[n] * r_var * (unit * scale[n]) * (unit * scale[n])
