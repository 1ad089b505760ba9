"""The layers of `lamp_sbl` with one B and exact zeros, at a cost of k N each for k non-zeros.

With one B, u = B v follows u <- B y - (B A) x + onsager u. So a vector takes one dense product, and after that only the
rows of B A that its non-zeros pick.
"""

from typing import Any

import numpy as np
from numba.np.unsafe.ndarray import to_fixed_tuple

from unfold.formulas import amp_sbl as formulas
from unfold.formulas import power_law
from unfold.kernels import lamp_sbl, m_step, tiles
from unfold.kernels.floats import ZERO, inline
from unfold.kernels.lamp_sbl import CUT, ONSAGER, STEP, Stack, add_step, law_from, load
from unfold.kernels.numba_tools import REORDERED, kernel, stage
from unfold.kernels.tiles import PADDING, UNIT, Answers

as_tuple: Any = to_fixed_tuple  # whose items stay in registers


@kernel(foreign=(formulas, power_law, lamp_sbl, m_step, tiles), fastmath=REORDERED)
def solve(stack: Stack, depth: int, block: int, y: np.ndarray, answers: Answers, first: int, last: int) -> None:
    """Only x is filled in."""
    if first == last:
        return
    (_, height, width), L, parts = stack.B.shape, y.shape[1], int(stack.sizes[2])
    T, D, N = min(last - first, block), L * parts, width // parts
    own_y, filtered = tiles.zeros((1, T, D, height // parts), y)[0], tiles.zeros((1, T, D, N), y)[0]
    state, scratch = tiles.zeros((1, 3, D, N), y)[0], tiles.zeros((1, 1, 5, N), y)[0, 0]
    support = np.zeros(N, np.uint32)
    for start in range(first, last, T):
        count = min(T, last - start)
        load(stack, y, own_y, answers.figures, start, count)
        np.dot(own_y[:count].reshape(count * L, -1), stack.B[0], filtered[:count].reshape(count * L, -1))
        _each(stack, depth, filtered[:count], state, scratch, support, answers, start)


@stage
def _each(
    stack: Stack, depth: int, filtered: np.ndarray, state: Any, scratch: Any, support: Any, answers: Answers, start: int
) -> None:
    for t in range(len(filtered)):
        _layers(stack, depth, filtered[t], state, scratch, support)
        tiles.write_x(
            state[0], state.dtype.type(answers.figures[UNIT, start + t]), stack.columns[1], answers.x[start + t]
        )


@stage
def _layers(
    stack: Stack, depth: int, c: np.ndarray, state: np.ndarray, scratch: np.ndarray, support: np.ndarray
) -> None:
    """From c = B y to x, which is the first of `state`."""
    x, u, values, (D, N) = state[0], state[1], state[2], c.shape
    r_energy, picked, live, gain, slope = scratch[0], scratch[1], scratch[2], scratch[3], scratch[4]
    k, divergence = 0, ZERO
    for position in range(depth):
        gains = stack.gains[min(position, len(stack.gains) - 1)]
        keep = gains[ONSAGER] * divergence
        for d in range(D):
            for n in range(N):
                u[d, n] = c[d, n] + (keep * u[d, n] if position else ZERO)
        _subtract_rows(stack, support, k, values, u)
        law, _, each = law_from(stack, gains, u)
        add_step(x, gains[STEP], u, position == 0, each, r_energy)

        k = _above(r_energy, max(power_law.least_energy(law, gains[CUT]), ZERO), support, k)
        whole = k + -k % PADDING
        for j in range(k):
            picked[j], live[j] = r_energy[support[j]], 1
        for j in range(k, whole):
            picked[j], live[j], support[j] = 0, 0, 0
        _, slopes = m_step.shrink(law, gains[CUT], picked[:whole], live, gain, slope)
        divergence = slopes / stack.sizes[0]
        for d in range(D):
            for j in range(whole):
                values[d, j] = live[j] * gain[j] * x[d, support[j]]
            for n in range(N):
                x[d, n] = 0
            for j in range(k):
                x[d, support[j]] = values[d, j]


@inline
def _above(values: np.ndarray, least: Any, places: np.ndarray, known: int) -> int:
    """Fill in the places of the values above `least`, and count them. Mostly they are among the `known` ones."""
    wanted, count = np.int32(0), np.uint64(0)
    for n in range(len(values)):
        wanted = np.int32(wanted + np.int32(values[n] > least))
    for j in range(known):
        place = places[count] = places[j]
        count += np.uint64(values[place] > least)
    if count < wanted:
        count = np.uint64(0)
        for n in range(len(values)):
            places[count] = n
            count += np.uint64(values[n] > least)
    return int(wanted)


@inline
def _subtract_rows(stack: Stack, support: np.ndarray, k: int, values: np.ndarray, u: np.ndarray) -> None:
    """u -= (B A) x for the `values` on the support, eight at a time. Past the last of the k they are 0."""
    (D, N), parts = u.shape, int(stack.sizes[2])
    for d in range(D):
        for out in range(parts):
            rows, target = stack.gram[d % parts, out], u[d - d % parts + out]
            for j in range(0, k, 8):
                i, x = as_tuple(support[j : j + 8], 8), as_tuple(values[d, j : j + 8], 8)
                for n in range(N):
                    first = x[0] * rows[i[0], n] + x[1] * rows[i[1], n] + x[2] * rows[i[2], n] + x[3] * rows[i[3], n]
                    second = x[4] * rows[i[4], n] + x[5] * rows[i[5], n] + x[6] * rows[i[6], n] + x[7] * rows[i[7], n]
                    target[n] -= first + second
