"""Sequential updates on the CPU, in double precision: each thread takes whole vectors, with C^-1 in its cache.

Coordinates go in blocks of eight, so that most of the work is in two small matrix products: one finds the block's
u = C^-1 a, and the other applies its rank-one updates to C^-1. In between, an update only corrects the later u.
A learned B takes every other row of a block for its b.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from unfold.formulas import sites as formulas
from unfold.kernels import rows, sequential, site
from unfold.kernels.floats import abs2, inline
from unfold.kernels.numba_tools import attempt, kernel, stage
from unfold.kernels.rows import TILE, Array, add_scaled, clear, conjugate, copy, dot, product
from unfold.kernels.sequential import EPSILON, Linear, Sites
from unfold.kernels.threads import share

MAX_ROWS, MAX_FACTORISED_ROWS = 1024, 128  # beyond these, torch's large products take over
BLOCK = 8

_kernel = kernel(foreign=(formulas, rows, sequential, site), _nrt=False)


class Scratch(NamedTuple):
    """One thread's padded arrays."""

    conjugated: Array  # (M, N): the conjugate of A
    inverse: Array  # (M, M): the transpose of C^-1, whose rows combine to u
    residual: Array  # (snapshots, M)
    columns: Array  # (8, M): the a of a block
    solved: Array  # (8, M): their u
    weighted: Array  # (8, M): the block's rank-one updates are weighted^T solved
    overlaps: Array  # (8, N): products with A
    steps: Array  # (2, snapshots): see `site.update`


def takes(A: Tensor, B: Tensor | None, y: Tensor) -> bool:
    return A.shape[1] <= MAX_ROWS


def factorise(A: Tensor, noise_var: Tensor, sites: Sites, linear: Linear) -> bool:
    """Fill `linear`, whose residual holds y. False says that nothing was done, rather than wait for the compiler."""
    return _run(_factorise, A.shape[2], A, noise_var, sites, linear)


def update(A: Tensor, B: Tensor | None, order: Tensor, *others: Any) -> bool:
    """The others are the rule, C^-1, and the posterior, sites and linear stage to update in place."""
    return _run(_update, order.shape[1], A, A[:0] if B is None else B.to(A.dtype).contiguous(), order, *others)


def _run(function: Callable[..., None], updates: int, A: Tensor, *others: Any) -> bool:
    (_, M, N), residual, arrays = A.shape, others[-1].residual, [_numpy(value) for value in (A, *others)]
    batch, L, _ = residual.shape
    shapes = (M, N), (M, M), (L, M), (BLOCK, M), (BLOCK, M), (BLOCK, M), (BLOCK, N), (2, L)

    def work(first: int, last: int) -> None:
        scratch = (rows.padded(height, width, residual.dtype) for height, width in shapes)
        function(first, last, Scratch(*scratch), *arrays)

    cost = (updates + BLOCK) * M * M
    return attempt(lambda: share(work, batch, cost), batch * L * N * M // 2)  # an entry is far dearer than elsewhere


def _numpy(value: Any) -> Any:
    """Views of the tensors in a named tuple. A missing s is an empty one, which saves compiling twice."""
    if isinstance(value, Tensor):
        return value.numpy(force=True)
    if isinstance(value, tuple):
        return type(value)(*map(_numpy, value))
    return np.empty((0, 1, 0)) if value is None else value


@_kernel
def _factorise(first: int, last: int, scratch: Scratch, A: Array, noise_var: Array, sites: Any, linear: Any) -> None:
    _, M, N = A.shape
    conjugated, matrix, residual, columns, _, weighted, _, _ = scratch
    for vector in range(first, last):
        _begin(scratch, A, linear, vector, first)
        for begin in range(0, N, BLOCK):
            size = min(BLOCK, N - begin)
            for t in range(size):
                conjugate(columns[t], conjugated[:, begin + t])
                for n in range(sites.mean.shape[1]):
                    add_scaled(residual[n], -sites.mean[vector, n, begin + t], columns[t])
                conjugate(weighted[t], columns[t], sites.var[vector, 0, begin + t])
            clear(weighted[size:])
            rows.add_outer_products(matrix, weighted, columns)

        mean_power = 0.0
        for i in range(M):
            mean_power += matrix[i, i].real / M
        for i in range(M):  # the floor of `gaussian.covariance_factor`
            matrix[i, i] += max(noise_var[vector, 0, 0], 4 * EPSILON * (matrix[i, i].real + mean_power), 1e-30)
        rows.invert(matrix, M)
        _finish(scratch, linear, vector, len(linear.s) > 0)


@_kernel
def _update(
    first: int, last: int, scratch: Scratch, A: Array, B: Array, order: Array, rule: Any, start: Array,
    posterior: Any, sites: Any, linear: Any,
) -> None:  # fmt: skip
    conjugated, inverse, _, columns, solved, weighted, _, _ = scratch
    M, T, L, each = A.shape[1], order.shape[1], sites.mean.shape[1], 2 if len(B) else 1
    tracked = len(linear.s) > 0 and 4 * T < M  # cheaper than finding every s_j anew
    for vector in range(first, last):
        _begin(scratch, A, linear, vector, first)
        for i in range(M):
            conjugate(inverse[i], start[vector, i])
        for begin in range(0, T, BLOCK // each):
            block = order[vector, begin : begin + BLOCK // each]
            size = each * len(block)
            for t in range(len(block)):
                conjugate(columns[each * t], conjugated[:, block[t]])
                if len(B):
                    conjugate(columns[2 * t + 1], B[min(vector, len(B) - 1), block[t]])
            product(solved[: size + -size % TILE], columns, inverse)
            for t in range(0, size, each):
                u, here = solved[t], (t, t + each - 1, vector, block[t // each])
                if L == 1:  # the same call, compiled without its loops over snapshots
                    weight = _coordinate(scratch, 1, rule, posterior, sites, *here)
                else:
                    weight = _coordinate(scratch, L, rule, posterior, sites, *here)
                conjugate(weighted[t], u, weight)  # (16)
                for later in range(t + each, size):
                    add_scaled(solved[later], weight * dot(u, columns[later]), u)
                if tracked:
                    _track(linear.s[vector, 0], scratch, u, weight)
            clear(weighted[size:])
            rows.add_outer_products(inverse, weighted, solved[: size + -size % TILE])
        _finish(scratch, linear, vector, len(linear.s) > 0 and not tracked)


@inline
def _coordinate(
    scratch: Scratch, L: int, rule: Any, posterior: Any, sites: Any, a: int, b: int, vector: int, j: int
) -> float:
    """Update a site and the residual, and return the weight of u u^H in C^-1. a and b are rows of the block."""
    _, _, residual, columns, solved, _, _, steps = scratch
    s = dot(solved[a], columns[a]).real + 1e-100  # a zero column must not divide by zero
    per_response = error_var = 1 / s
    if b != a:
        response = dot(solved[b], columns[a]) + 1e-100
        per_response = np.conj(response) * (1 / abs2(response))
        error_var = (dot(solved[b], columns[b]).real + 1e-100) / abs2(response)
    for n in range(L):
        steps[0, n] = dot(solved[b], residual[n]) * per_response
    change = site.update(error_var, steps, L, rule, posterior, sites, vector, j)
    for n in range(L):
        add_scaled(residual[n], -steps[0, n], columns[a])  # (15)
    return -change / (1 + change * s)


@inline
def _track(s: Array, scratch: Scratch, u: Array, weight: float) -> None:
    """Follow C^-1 += weight u u^H in every s_j."""
    overlap = scratch.overlaps[0]
    clear(overlap)
    for i in range(len(scratch.conjugated)):
        add_scaled(overlap, u[i], scratch.conjugated[i])
    for j in range(len(s)):
        s[j] += weight * abs2(overlap[j])


@inline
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


@stage
def _begin(scratch: Scratch, A: Array, linear: Any, vector: int, first: int) -> None:
    """Fetch a vector's A and residual. The vector before it may have left NaN in the padding."""
    if vector == first or len(A) > 1:
        for i in range(A.shape[1]):
            conjugate(scratch.conjugated[i], A[min(vector, len(A) - 1), i])
    for array in (scratch.inverse, scratch.residual, scratch.columns, scratch.weighted):
        clear(array)
    for n in range(linear.residual.shape[1]):
        copy(scratch.residual[n], linear.residual[vector, n])


@stage
def _finish(scratch: Scratch, linear: Any, vector: int, with_s: bool) -> None:
    for i in range(linear.inverse.shape[1]):
        conjugate(linear.inverse[vector, i], scratch.inverse[i])
    for n in range(linear.residual.shape[1]):
        copy(linear.residual[vector, n], scratch.residual[n])
    if with_s:
        _quadratic_forms(linear.s[vector, 0], scratch)
