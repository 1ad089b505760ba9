"""Sequential updates on the CPU, in double precision: each thread takes whole vectors, with C^-1 in its cache.

Coordinates go in blocks of eight, so that most of the work is in two small matrix products: one finds the block's
u = C^-1 a, and the other applies its rank-one updates to C^-1. In between, an update only corrects the later u.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from unfold.kernels import rows, sequential, site
from unfold.kernels.numba_tools import kernel
from unfold.kernels.rows import TILE, Array, add_scaled, clear, conjugate, copy, dot, inlined, product
from unfold.kernels.threads import share

MAX_ROWS = 1024  # beyond these two, torch's large products take over
MAX_FACTORISED_ROWS = 128
BLOCK = 8

_kernel = kernel(foreign=(rows, sequential, site), _nrt=False)


class Scratch(NamedTuple):
    """One thread's padded arrays."""

    conjugated: Array  # (M, N): the conjugate of A
    inverse: Array  # (M, M): the transpose of C^-1, whose rows combine to u
    residual: Array  # (snapshots, M)
    columns: Array  # (8, M): the a of a block
    solved: Array  # (8, M): their u
    weighted: Array  # (8, M): the block's rank-one updates are weighted^T solved
    overlaps: Array  # (8, N): products with A


def factorise(*arguments: Any) -> None:
    _run(_factorise, arguments[0].shape[2], *arguments)


def update(*arguments: Any) -> None:
    _run(_update, arguments[1].shape[1], *arguments)


def argsort(keys: Tensor) -> Tensor:
    (batch, N), values, order = keys.shape, keys.numpy(), np.full(keys.shape, -1, np.int64)
    share(lambda first, last: _argsort(values[first:last], order[first:last]), batch, N * N)
    return torch.from_numpy(order)


def _run(function: Callable[..., None], updates: int, A: Tensor, *others: Any) -> None:
    (_, M, N), residual, arrays = A.shape, others[-1].residual, [_numpy(value) for value in (A, *others)]
    shapes = (M, N), (M, M), residual.shape[1:], (BLOCK, M), (BLOCK, M), (BLOCK, M), (BLOCK, N)

    def work(first: int, last: int) -> None:
        function(first, last, Scratch(*(rows.padded(*shape, residual.dtype) for shape in shapes)), *arrays)

    share(work, len(residual), (updates + BLOCK) * M * M)


def _numpy(value: Any) -> Any:
    """Views of the tensors in a named tuple. A missing s is an empty one, which saves compiling twice."""
    if isinstance(value, Tensor):
        return value.detach().numpy()
    if isinstance(value, tuple):
        return type(value)(*map(_numpy, value))
    return np.empty((0, 1, 0)) if value is None else value


@_kernel
def _factorise(first: int, last: int, scratch: Scratch, A: Array, noise_var: Array, sites: Any, linear: Any) -> None:
    _, M, N = A.shape
    conjugated, matrix, residual, columns, _, weighted, _ = scratch
    for vector in range(first, last):
        _begin(scratch, A, linear, vector, first)
        for begin in range(0, N, BLOCK):
            size = min(BLOCK, N - begin)
            for t in range(size):
                conjugate(columns[t], conjugated[:, begin + t])
                add_scaled(residual[0], -sites.mean[vector, 0, begin + t], columns[t])
                conjugate(weighted[t], columns[t], sites.var[vector, 0, begin + t])
            clear(weighted[size:])
            rows.add_outer_products(matrix, weighted, columns)

        mean_power = 0.0
        for i in range(M):
            mean_power += matrix[i, i].real / M
        for i in range(M):  # the floor of `gaussian.covariance_factor`
            matrix[i, i] += max(noise_var[vector, 0, 0], 4 * site.EPSILON * (matrix[i, i].real + mean_power), 1e-30)
        rows.invert(matrix, M)
        _finish(scratch, linear, vector, len(linear.s) > 0)


@_kernel
def _update(
    first: int, last: int, scratch: Scratch, A: Array, order: Array, rule: Any, start: Array,
    posterior: Any, sites: Any, linear: Any,
) -> None:  # fmt: skip
    (_, M, N), T = A.shape, order.shape[1]
    conjugated, inverse, residual, columns, solved, weighted, overlaps = scratch
    tracked = len(linear.s) > 0 and 4 * T < M  # cheaper than finding every s_j anew
    for vector in range(first, last):
        _begin(scratch, A, linear, vector, first)
        for i in range(M):
            conjugate(inverse[i], start[vector, i])
        for begin in range(0, T, BLOCK):
            size = min(BLOCK, T - begin)
            for t in range(size):
                conjugate(columns[t], conjugated[:, order[vector, begin + t]])
            product(solved[: size + -size % TILE], columns, inverse)
            for t in range(size):
                a, u = columns[t], solved[t]
                s, q = dot(u, a).real, dot(u, residual[0])
                mean_change, var_change = site.update(s, q, rule, posterior, sites, vector, order[vector, begin + t])
                weight = -var_change / (1 + var_change * s)
                add_scaled(residual[0], -mean_change, a)  # (15)
                conjugate(weighted[t], u, weight)  # (16)
                for later in range(t + 1, size):
                    add_scaled(solved[later], weight * dot(u, columns[later]), u)
                if tracked:
                    clear(overlaps[:1])
                    for i in range(M):
                        add_scaled(overlaps[0], u[i], conjugated[i])
                    for j in range(N):
                        linear.s[vector, 0, j] += weight * (np.conj(overlaps[0, j]) * overlaps[0, j]).real
            clear(weighted[size:])
            rows.add_outer_products(inverse, weighted, solved[: size + -size % TILE])
        _finish(scratch, linear, vector, len(linear.s) > 0 and not tracked)


@_kernel
def _argsort(keys: Array, order: Array) -> None:
    """A key's place is the number of smaller ones, or the next that is free. Counting has no branch to mispredict."""
    for vector in range(len(keys)):
        row = keys[vector]
        for i in range(len(row)):
            place = 0
            for j in range(len(row)):
                place += row[j] < row[i]
            while order[vector, place] >= 0:
                place += 1
            order[vector, place] = i


@inlined
def _quadratic_forms(s: Array, scratch: Scratch) -> None:
    """Every s_j, from the blocks of C^-1 on one side of the diagonal. Those on it are halved in `scratch`."""
    conjugated, inverse, overlaps = scratch.conjugated, scratch.inverse, scratch.overlaps
    s[:] = 0
    for begin in range(0, len(inverse), BLOCK):
        end = min(begin + BLOCK, len(inverse))
        for i in range(begin, end):
            diagonal = inverse[i, begin:]
            for k in range(BLOCK):
                diagonal[k] *= 0.5
        product(overlaps[: end - begin], inverse[begin:], conjugated[:end])
        for i in range(begin, end):
            row, overlap = conjugated[i], overlaps[i - begin]
            for j in range(len(s)):
                s[j] += 2 * (np.conj(row[j]) * overlap[j]).real


@inlined
def _begin(scratch: Scratch, A: Array, linear: Any, vector: int, first: int) -> None:
    """Fetch a vector's A and residual. The vector before it may have left NaN in the padding."""
    if vector == first or len(A) > 1:
        for i in range(A.shape[1]):
            conjugate(scratch.conjugated[i], A[min(vector, len(A) - 1), i])
    for array in (scratch.inverse, scratch.residual, scratch.columns, scratch.weighted):
        clear(array)
    copy(scratch.residual[0], linear.residual[vector, 0])


@inlined
def _finish(scratch: Scratch, linear: Any, vector: int, with_s: bool) -> None:
    for i in range(linear.inverse.shape[1]):
        conjugate(linear.inverse[vector, i], scratch.inverse[i])
    copy(linear.residual[vector, 0], scratch.residual[0])
    if with_s:
        _quadratic_forms(linear.s[vector, 0], scratch)
