"""The layers of `lamp_sbl` with one B and exact zeros, at a cost of k N each for k non-zeros.

With one B, u = B v follows u <- B y - (B A) x + onsager u. So a vector takes one dense product, and after that only the
rows of B A that its non-zeros pick.
"""

import numpy as np

from unfold.formulas import amp_sbl as formulas
from unfold.formulas import power_law
from unfold.kernels import lamp_sbl, m_step, tiles
from unfold.kernels.floats import ZERO
from unfold.kernels.lamp_sbl import CUT, ONSAGER, STEP, Stack, add_step, law_from, load
from unfold.kernels.numba_tools import REORDERED, kernel, stage
from unfold.kernels.tiles import PADDING, UNIT, Answers


@kernel(foreign=(formulas, power_law, lamp_sbl, m_step, tiles), fastmath=REORDERED)
def solve(stack: Stack, depth: int, block: int, y: np.ndarray, answers: Answers, first: int, last: int) -> None:
    """Only x is filled in."""
    (_, height, width), L, parts = stack.B.shape, y.shape[1], int(stack.sizes[2])
    T, D, N = min(last - first, block), L * parts, width // parts
    own_y, filtered = tiles.zeros((1, T, D, height // parts), y)[0], tiles.zeros((1, T, D, N), y)[0]
    state, scratch = tiles.zeros((1, 3, D, N), y)[0], tiles.zeros((1, 1, 4, N + PADDING), y)[0, 0]
    support = np.zeros(N + PADDING, np.uint32)
    for start in range(first, last, T):
        count = min(T, last - start)
        for t in range(count):
            load(stack, y[start + t], own_y[t], answers.figures, start + t)
        np.dot(own_y[:count].reshape(count * L, -1), stack.B[0], filtered[:count].reshape(count * L, -1))
        for t in range(count):
            _layers(stack, depth, filtered[t], state, scratch, support)
            tiles.write_x(
                state[0], y.dtype.type(answers.figures[UNIT, start + t]), stack.columns[1], answers.x[start + t]
            )


@stage
def _layers(
    stack: Stack, depth: int, c: np.ndarray, state: np.ndarray, scratch: np.ndarray, support: np.ndarray
) -> None:
    """From c = B y to x, which is the first of `state`."""
    x, u, r, (D, N) = state[0], state[1], state[2], c.shape
    r_energy, picked, gain, slope, k, divergence = scratch[0], scratch[1], scratch[2], scratch[3], 0, ZERO
    for position in range(depth):
        gains = stack.gains[min(position, len(stack.gains) - 1)]
        keep = gains[ONSAGER] * divergence
        for d in range(D):
            for n in range(N):
                u[d, n] = c[d, n] + (keep * u[d, n] if position else ZERO)
        _subtract_rows(stack, support, k, x, u)
        law, _, each = law_from(stack, gains, u)
        add_step(x, gains[STEP], u, position == 0, each, r, r_energy)

        least, k = max(power_law.least_energy(law, gains[CUT]), ZERO), np.uint64(0)
        for n in range(N):
            support[k], picked[k] = n, r_energy[n]
            k += np.uint64(r_energy[n] > least)
        k = np.int64(k)
        whole = k + -k % PADDING
        for j in range(k, k + PADDING):
            picked[j] = 0
        _, slopes = m_step.shrink(law, gains[CUT], picked[:whole], _live(r_energy, k, whole), gain, slope)
        divergence = slopes / stack.sizes[0]
        for d in range(D):
            for n in range(N):
                x[d, n] = 0
            for j in range(k):
                x[d, support[j]] = gain[j] * r[d, support[j]]


@stage
def _live(flags: np.ndarray, k: int, whole: int) -> np.ndarray:
    for j in range(whole):
        flags[j] = j < k
    return flags


@stage
def _subtract_rows(stack: Stack, support: np.ndarray, k: int, x: np.ndarray, u: np.ndarray) -> None:
    """u -= (B A) x, four non-zeros at a time."""
    (D, N), parts = x.shape, int(stack.sizes[2])
    for d in range(D):
        part = d % parts
        for j in range(0, k, 4):
            a, b, c, e = support[j], support[j + 1], support[j + 2], support[j + 3]
            x_a, x_b = x[d, a], x[d, b] if j + 1 < k else ZERO
            x_c, x_e = x[d, c] if j + 2 < k else ZERO, x[d, e] if j + 3 < k else ZERO
            for out in range(parts):
                rows, target = stack.gram[part, out], u[d - part + out]
                for n in range(N):
                    target[n] -= x_a * rows[a, n] + x_b * rows[b, n] + x_c * rows[c, n] + x_e * rows[e, n]
