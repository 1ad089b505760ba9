"""`Omp` on the Gram matrix, in double precision: a step costs k N, where the residual's own correlation costs M N.

It keeps each basis vector's correlations with the columns instead of the vector itself. That halves the digits, so it
leaves to the layer any vector that needs more, and any that meets a nearly dependent column.
"""

from typing import Any, NamedTuple

import numpy as np

from unfold.formulas import omp as formulas
from unfold.kernels import tiles
from unfold.kernels.floats import abs2, inline, on_floats
from unfold.kernels.numba_tools import REORDERED, kernel, stage
from unfold.kernels.tiles import ITERATIONS, NOISE_VAR, RESIDUAL, SETTLED, UNIT, WHOLE

RESOLVED = 1e-12  # the least share of y's energy that a residual can be told to be
LEAST_LENGTH = 1e-4  # squared, of what a column adds to the basis


class Columns(NamedTuple):
    """Of unit norm, or 0."""

    conjugate: np.ndarray  # (M, N)
    gram: np.ndarray  # (N, N): row j is A^H a_j
    scale: np.ndarray  # what takes their x to the user's units


class Pursuit(NamedTuple):
    """Scratch for one vector."""

    basis: np.ndarray  # (K, N): row i is A^H q_i
    recipes: np.ndarray  # (K, K): q_i in terms of the chosen columns
    support: np.ndarray
    fit: np.ndarray  # (snapshots, K)
    overlap: np.ndarray
    match: np.ndarray


@kernel(foreign=(on_floats(formulas), tiles), fastmath=REORDERED)
def solve(
    A: Columns,
    limit: int,
    exact: bool,
    given: np.ndarray,
    y: np.ndarray,
    x: np.ndarray,
    figures: Any,
    first: int,
    last: int,
) -> None:
    """`given` holds no noise variance, one, or one for each vector."""
    if first == last:
        return
    (M, N), L, dtype = A.conjugate.shape, y.shape[1], A.gram.dtype
    K, rows = min(limit, M, N) + 1, y[first:last].reshape(-1, M).astype(dtype)
    arrays = np.empty((K, N), dtype), np.empty((K, K), dtype), np.empty(K, np.int64), np.empty((L, K), dtype)
    pursuit, correlations = Pursuit(*arrays, np.empty(K, dtype), np.empty(N)), np.dot(rows, A.conjugate)
    for v in range(first, last):
        own, energy = slice((v - first) * L, (v - first + 1) * L), 0.0
        for value in rows[own].flat:
            energy += abs2(value) / L
        power = energy / N if energy else 1.0  # the layer's unit, squared
        noise_var = given[min(v, len(given) - 1)] / power if len(given) else 0.0
        size, left = _pursue(A, pursuit, correlations[own], power, noise_var, limit, np.finfo(A.scale.dtype).eps)
        x[v] = 0
        for j in range(size):
            for snapshot in range(L):
                x[v, snapshot, pursuit.support[j]] = pursuit.fit[snapshot, j] * A.scale[pursuit.support[j]]
        figures[UNIT, v], figures[NOISE_VAR, v], figures[WHOLE, v] = np.sqrt(power), noise_var, energy / power
        figures[ITERATIONS, v], figures[RESIDUAL, v], figures[SETTLED, v] = limit if exact else size, left, size > 0


@stage
def _pursue(
    A: Columns, pursuit: Pursuit, correlations: np.ndarray, power: float, noise_var: float, limit: int, epsilon: float
) -> tuple[int, float]:
    """The size of the support, which is 0 for a vector that is left to the layer, and the residual's energy."""
    (M, N), L, match, left = A.conjugate.shape, len(correlations), pursuit.match, float(len(A.gram))
    for size in range(min(limit, M, N)):
        if formulas.is_explained(left, noise_var, float(M), float(N), epsilon):
            return size, left
        for snapshot in range(L):
            for n in range(N):
                match[n] = abs2(correlations[snapshot, n]) + (match[n] if snapshot else 0.0)
        j = pursuit.support[size] = _largest(match)
        length = _extend(A, pursuit, size, j)
        if left < RESOLVED * N or length < LEAST_LENGTH:
            return 0, left
        direction, recipe, growth = pursuit.basis[size], pursuit.recipes[size], 0.0
        for snapshot in range(L):
            amount, fit = correlations[snapshot, j] / np.sqrt(length), pursuit.fit[snapshot]
            left, fit[size] = left - abs2(amount) / (L * power), 0
            for n in range(N):
                correlations[snapshot, n] -= amount * direction[n]
            for i in range(size + 1):
                fit[i] += amount * recipe[i]
        for i in range(size + 1):
            growth += abs2(recipe[i])
        if formulas.blows_up(match[j] / (L * power), noise_var, left, max(M - size - 1.0, 1.0), growth):
            return 0, left
    return min(limit, M, N), left


@inline
def _largest(values: np.ndarray) -> int:
    """The first place of the largest. Floats that are not negative sort as their bits do, and those vectorise."""
    bits, most, place = values.view(np.int64), 0, len(values)
    for n in range(len(bits)):
        most = max(most, bits[n])
    for n in range(len(bits)):
        place = min(place, n if bits[n] == most else len(bits) - 1)
    return place


@inline
def _extend(A: Columns, pursuit: Pursuit, size: int, j: int) -> float:
    """One Gram-Schmidt step with column j. Returns the squared length of what it adds."""
    basis, overlap, length = pursuit.basis, pursuit.overlap, A.gram[j, j].real
    for i in range(size):
        overlap[i] = np.conj(basis[i, j])
        length -= abs2(overlap[i])
    factor, N = 1 / np.sqrt(max(length, LEAST_LENGTH)), basis.shape[1]
    for n in range(N):
        basis[size, n] = factor * A.gram[j, n]
    for n in range(size):
        pursuit.recipes[size, n], overlap[n] = 0, factor * overlap[n]
    _subtract(basis, size, overlap, N)
    _subtract(pursuit.recipes, size, overlap, size)
    pursuit.recipes[size, size] = factor
    for i in range(size + 1):
        pursuit.recipes[i, size + 1] = 0
    return length


@inline
def _subtract(rows: np.ndarray, count: int, weights: np.ndarray, width: int) -> None:
    """Take the weighted first `count` rows off the next one, four at a time while they last."""
    target, whole = rows[count], count - count % 4
    for i in range(0, whole, 4):
        a, b, c, d = weights[i], weights[i + 1], weights[i + 2], weights[i + 3]
        for n in range(width):
            target[n] -= a * rows[i, n] + b * rows[i + 1, n] + c * rows[i + 2, n] + d * rows[i + 3, n]
    for i in range(whole, count):
        for n in range(width):
            target[n] -= weights[i] * rows[i, n]
