"""The sequential sweep on the CPU, in double precision: each thread takes whole vectors, with C^-1 in its cache.

Coordinates go in blocks of eight, so that most of the work is in two small matrix products: one finds the block's
u = C^-1 a, and the other applies its rank-one updates to C^-1. In between, an update only corrects the later u.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from unfold.kernels import sweep_simd as simd
from unfold.kernels import sweep_site as site
from unfold.kernels.numba_tools import kernel
from unfold.kernels.sweep import RuleArrays
from unfold.kernels.sweep_simd import LANES, add_product, add_scaled, clear, dot, inlined, prefetch, scale
from unfold.kernels.threads import share
from unfold.layers.parts.crossovers import Sites
from unfold.layers.parts.sweep import Linear
from unfold.priors import Posterior

MAX_ROWS = 1024  # beyond these two, torch's large products take over
MAX_FACTORISED_ROWS = 128

Array = np.ndarray
_kernel = kernel(foreign=(inspect.getsource(simd), inspect.getsource(site), site.IMPORTED), _nrt=False)


class Scratch(NamedTuple):
    """One thread's padded arrays."""

    columns: Array  # (N, M): A^T
    inverse: Array  # (M, M)
    residual: Array  # (1, M)
    block: Array  # (8, M): the columns a of a block
    solved: Array  # (8, M): their u
    weighted: Array  # (8, M): the rank-one updates are solved^T weighted


def factorise(A: Tensor, noise_var: Tensor, sites: Sites, linear: Linear) -> None:
    """Fill `linear`, whose residual holds y."""
    _run(_factorise, len(noise_var), A.shape[2], A, noise_var, sites, linear)


def sweep(
    A: Tensor, order: Tensor, rule: RuleArrays, start: Tensor, posterior: Posterior, sites: Sites, linear: Linear
) -> None:
    """Update `posterior`, `sites` and `linear` in place, from C^-1 = `start`."""
    _run(_sweep, len(order), order.shape[1], A, order, rule, start, posterior, sites, linear)


def argsort(keys: Tensor) -> Tensor:
    (batch, N), rows, order = keys.shape, keys.numpy(), np.full(keys.shape, -1, np.int64)
    share(lambda first, last: _argsort(rows[first:last], order[first:last]), batch, N * N)
    return torch.from_numpy(order)


def _run(function: Callable[..., None], batch: int, updates: int, A: Tensor, *others: Any) -> None:
    (_, M, N), arrays = A.shape, [_numpy(value) for value in (A, *others)]

    def work(first: int, last: int) -> None:
        function(first, last, Scratch(*(simd.zeros(rows, M) for rows in (N, M, 1, LANES, LANES, LANES))), *arrays)

    share(work, batch, (updates + LANES) * M * M)


def _numpy(value: Any) -> Any:
    """Views of the tensors in a named tuple. A missing s is an empty one, which saves compiling twice."""
    if isinstance(value, tuple):
        return type(value)(*map(_numpy, value))
    if isinstance(value, Tensor):
        return value.detach().numpy()
    return np.empty((0, 1, 0)) if value is None else value


@_kernel
def _factorise(first: int, last: int, scratch: Scratch, A: Array, noise_var: Array, sites: Any, linear: Any) -> None:
    _, M, N = A.shape
    columns, matrix, residual, _, _, weighted = scratch
    for vector in range(first, last):
        _begin(scratch, A, linear, vector, first)
        for begin in range(0, N, LANES):
            size = min(LANES, N - begin)
            for t in range(size):
                prefetch(A[min(vector + 1, len(A) - 1)], begin + t, N)
                add_scaled(residual[0], -sites.mean[vector, 0, begin + t], columns[begin + t])
                scale(weighted[t], sites.var[vector, 0, begin + t], columns[begin + t])
            add_product(matrix[:M], columns[begin:].T, weighted, size)

        mean_power = 0.0
        for i in range(M):
            mean_power += matrix[i, i] / M
        for i in range(M):  # the floor of `gaussian.covariance_factor`
            matrix[i, i] += max(noise_var[vector, 0, 0], 4 * site.EPSILON * (matrix[i, i] + mean_power), 1e-30)
        _invert(matrix, M)
        _finish(scratch, linear, vector, len(linear.s) > 0)


@_kernel
def _sweep(
    first: int, last: int, scratch: Scratch, A: Array, order: Array, rule: Any, start: Array,
    posterior: Any, sites: Any, linear: Any,
) -> None:  # fmt: skip
    (_, M, N), T = A.shape, order.shape[1]
    columns, inverse, residual, block, solved, weighted = scratch
    tracked = len(linear.s) > 0 and 4 * T < M  # cheaper than finding every s_j anew
    for vector in range(first, last):
        following = min(vector + 1, last - 1)
        _begin(scratch, A, linear, vector, first)
        _copy(inverse, start[vector], M, M)
        for begin in range(0, T, LANES):
            size = min(LANES, T - begin)
            for t in range(size):
                scale(block[t], 1.0, columns[order[vector, begin + t]])
            clear(solved)
            add_product(solved[:size], block, inverse, M)
            for t in range(size):
                if T >= M:  # there is time to fetch what comes next from memory
                    prefetch(A[min(following, len(A) - 1)], begin + t, T)
                    prefetch(start[following], begin + t, T)
                    prefetch(linear.inverse[vector], begin + t, T)
                a, u = block[t], solved[t]
                s, q = dot(u, a), dot(u, residual[0])
                mean_change, var_change = site.update(s, q, rule, posterior, sites, vector, order[vector, begin + t])
                weight = -var_change / (1 + var_change * s)
                add_scaled(residual[0], -mean_change, a)  # (15)
                scale(weighted[t], weight, u)  # (16)
                for later in range(t + 1, size):
                    add_scaled(solved[later], weight * dot(u, block[later]), u)
                for j in range(N if tracked else 0):
                    linear.s[vector, 0, j] += weight * dot(u, columns[j]) ** 2
            add_product(inverse[:M], solved.T, weighted, size)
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
def _invert(matrix: Array, M: int) -> None:
    """Gauss-Jordan elimination in place. A positive definite matrix needs no pivoting, and any other becomes NaN."""
    for k in range(M):
        reciprocal = 1 / matrix[k, k] if matrix[k, k] > 0 else math.nan
        scale(matrix[k], reciprocal, matrix[k])
        for i in range(M):
            if i != k:
                factor = -matrix[i, k]
                add_scaled(matrix[i], factor, matrix[k])
                matrix[i, k] = factor * reciprocal
        matrix[k, k] = reciprocal


@inlined
def _quadratic_forms(s: Array, scratch: Scratch, M: int) -> None:
    """Every s_j, from the upper triangle of C^-1, which takes its place in `scratch`."""
    columns, inverse, solved = scratch.columns, scratch.inverse, scratch.solved
    for i in range(M):
        inverse[i, i] /= 2
        for j in range(i):
            inverse[i, j] = 0.0
    for begin in range(0, len(s), LANES):
        size = min(LANES, len(s) - begin)
        clear(solved)
        add_product(solved[:size], columns[begin:], inverse, M, True)
        for t in range(size):
            s[begin + t] = 2 * dot(solved[t], columns[begin + t])


@inlined
def _begin(scratch: Scratch, A: Array, linear: Any, vector: int, first: int) -> None:
    """Fetch a vector's A and residual. The vector before it may have left NaN in the padding."""
    _, M, N = A.shape
    if vector == first or len(A) > 1:
        _copy(scratch.columns, A[min(vector, len(A) - 1)].T, N, M)
    clear(scratch.inverse)
    clear(scratch.residual)
    _copy(scratch.residual, linear.residual[vector], 1, M)


@inlined
def _finish(scratch: Scratch, linear: Any, vector: int, with_s: bool) -> None:
    M = linear.inverse.shape[1]
    _copy(linear.inverse[vector], scratch.inverse, M, M)
    _copy(linear.residual[vector], scratch.residual, 1, M)
    if with_s:
        _quadratic_forms(linear.s[vector, 0], scratch, M)


@inlined
def _copy(out: Array, matrix: Array, rows: int, columns: int) -> None:
    for i in range(rows):
        for j in range(columns):
            out[i, j] = matrix[i, j]
