"""Small dense algebra for Numba, in double precision, on arrays padded with zeros to whole vector registers.

A complex product is two real ones, on rows in which real and imaginary parts alternate.
"""

from typing import Any

import numpy as np
import torch

from unfold.kernels.floats import inline
from unfold.kernels.numba_tools import stage

LANES = 8  # the doubles in the widest register; a row is a multiple of it, so that its loops need no scalar tail
TILE = 4  # a product takes so many rows at once

Array = np.ndarray


def padded(rows: int, columns: int, dtype: torch.dtype) -> Array:
    """Torch starts it on a cache line, which NumPy does not."""
    return torch.zeros(rows + -rows % TILE, columns + -columns % LANES, dtype=dtype).numpy()


@inline
def clear(matrix: Array) -> None:
    for i in range(matrix.size):
        matrix.flat[i] = 0


@inline
def product(out: Array, left: Array, right: Array) -> None:
    """out = left right, for an `out` of a few rows."""
    parts, factors = out.itemsize // 8, left.view(np.float64)
    clear(out)
    for part in range(parts - 1, -1, -1):
        _add_real_product(out.view(np.float64), factors[:, part::parts], right.view(np.float64))
        if part:
            _times_i(out.view(np.float64))


@inline
def add_outer_products(out: Array, left: Array, right: Array) -> None:
    """out += left^T right, for a `right` of a few rows, which is spoilt."""
    parts, factors = out.itemsize // 8, left.view(np.float64)
    for part in range(parts):
        if part:
            _times_i(right.view(np.float64))
        _add_real_product(out.view(np.float64), factors[:, part::parts].T, right.view(np.float64))


@inline
def _times_i(pairs: Array) -> None:
    for n in range(pairs.size // 2):
        pairs.flat[2 * n], pairs.flat[2 * n + 1] = -pairs.flat[2 * n + 1], pairs.flat[2 * n]


@stage
def _add_real_product(out: Array, left: Array, right: Array) -> None:
    """One row from each quarter of `out` at a time, with its factors in registers.

    LLVM then checks for overlap outside the loop over i. With four neighbouring rows this takes 1.5 times as long.
    """
    n = len(out) // TILE
    a, b, c, d = out, out[n:], out[2 * n :], out[3 * n :]
    left_a, left_b, left_c, left_d = left, left[n:], left[2 * n :], left[3 * n :]
    for tile in range(len(right) // TILE):
        k = TILE * tile
        rows = right[k:]
        for i in range(n):
            factors = _four(left_a[i], k), _four(left_b[i], k), _four(left_c[i], k), _four(left_d[i], k)
            for j in range(out.shape[1] // LANES * LANES):
                column = rows[0, j], rows[1, j], rows[2, j], rows[3, j]
                first, second = _sum(a[i, j], factors[0], column), _sum(b[i, j], factors[1], column)
                third, fourth = _sum(c[i, j], factors[2], column), _sum(d[i, j], factors[3], column)
                a[i, j], b[i, j], c[i, j], d[i, j] = first, second, third, fourth


@inline
def _four(row: Array, k: int) -> tuple:
    return row[k], row[k + 1], row[k + 2], row[k + 3]


@inline
def _sum(start: float, a: tuple, b: tuple) -> float:
    return start + a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3]


@inline
def add_scaled(out: Array, factor: Any, row: Array) -> None:
    for j in range(len(out) // LANES * LANES):
        out[j] += factor * row[j]


@inline
def dot(u: Array, row: Array) -> Any:
    """u^H row."""
    total = 0.0
    for j in range(len(u) // LANES * LANES):
        total += np.conj(u[j]) * row[j]
    return total


@inline
def conjugate(out: Array, row: Array, factor: float = 1.0) -> None:
    """out = factor conj(row), where either may lack the padding."""
    for j in range(min(len(out), len(row))):
        out[j] = factor * np.conj(row[j])


@inline
def copy(out: Array, row: Array) -> None:
    for j in range(min(len(out), len(row))):
        out[j] = row[j]


@inline
def invert(matrix: Array, size: int) -> None:
    """Gauss-Jordan elimination in place. A positive definite matrix needs no pivoting, and any other becomes NaN."""
    for k in range(size):
        reciprocal = 1 / matrix[k, k].real if matrix[k, k].real > 0 else np.nan
        for j in range(matrix.shape[1]):
            matrix[k, j] *= reciprocal
        for i in range(size):
            if i != k:
                factor = -matrix[i, k]
                add_scaled(matrix[i], factor, matrix[k])
                matrix[i, k] = factor * reciprocal
        matrix[k, k] = reciprocal
