"""The Gaussian posterior on one support S, kept up to date while columns come and go (the sweep operator).

With unit columns Phi, G = Phi^H Phi and H = G_SS + ridge I, it holds

    table[L + slot]   for the column i in that slot, row i of H^-1 G_S: off the support and of -H^-1 on it
    table[:L]         for each of the L snapshots, residual^H Phi off the support and conj(mean) on it
    diagonal          ridge + G_jj - G_jS H^-1 G_Sj off the support, and -(H^-1)_jj on it

so that `diagonal` is negative just on the support. A change of one column is one pivot, and costs |S| N.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import njit

EMPTY = -1
TOTALS = np.dtype([(name, float) for name in ("ridge", "size", "energy", "residual", "log_det", "work")])

# For what only kernels call, and what allocates nothing. Without reference counts it compiles and runs twice as fast.
_BARE: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
inner: Any = njit(fastmath=True, error_model="numpy", **_BARE)


class Swept(NamedTuple):
    Phi: np.ndarray  # (M, N)
    gram: np.ndarray  # (N, N), or (0, N) if its rows are to be computed when they are needed
    correlations: np.ndarray  # (L, N): y^H Phi
    slots: np.ndarray  # the column in each, or EMPTY
    table: np.ndarray  # (L + slots, N)
    diagonal: np.ndarray  # (N,)
    gram_row: np.ndarray  # (N,), scratch
    spare_slots: np.ndarray  # scratch
    totals: Any  # a record of TOTALS: ||y||^2, that less mean^H H mean, log det H, and the multiplications so far


@inner
def abs2(z: Any) -> Any:
    return z.real * z.real + z.imag * z.imag


@inner
def add(swept: Swept, slot: int, j: int) -> None:
    """Put column j into an empty slot, unless rounding has made it depend on the support."""
    if not swept.diagonal[j] > 0:
        return
    table, L = swept.table, len(swept.correlations)
    row, gram_row = table[L + slot], swept.gram_row
    _load_gram_row(swept, j)
    copy(row, gram_row)
    for other, i in enumerate(swept.slots):
        if i != EMPTY:
            _subtract(row, gram_row[i], table[L + other])
    for other, i in enumerate(swept.slots):
        if i != EMPTY:
            row[i] = np.conj(table[L + other, j])
    _pivot(swept, row, j)
    swept.slots[slot] = j
    swept.totals.size += 1


@inner
def remove(swept: Swept, slot: int) -> None:
    j, swept.slots[slot] = swept.slots[slot], EMPTY
    swept.totals.size -= 1
    _pivot(swept, swept.table[len(swept.correlations) + slot], j)


@inner
def rebuild(swept: Swept, slots: np.ndarray, ridge: float) -> None:
    """Start afresh with these columns, which also sheds the rounding errors of earlier pivots."""
    totals = swept.totals
    totals.ridge, totals.size, totals.residual, totals.log_det = ridge, 0, totals.energy, 0
    fill(swept.diagonal, 1 + ridge)
    for snapshot, correlation in enumerate(swept.correlations):
        copy(swept.table[snapshot], correlation)
    copy(swept.spare_slots, slots)
    fill(swept.slots, EMPTY)
    for slot, j in enumerate(swept.spare_slots):
        if j != EMPTY:
            add(swept, slot, j)


@inner
def _pivot(swept: Swept, row: np.ndarray, j: int) -> None:
    """Eliminate entry j, whose `row` is in no filled slot, from all the others."""
    diagonal, totals, L = swept.diagonal, swept.totals, len(swept.correlations)
    inverse = 1 / diagonal[j]
    for position, other in enumerate(swept.table):
        if position < L or swept.slots[position - L] != EMPTY:
            entry = other[j]
            _subtract(other, entry * inverse, row)
            other[j] = entry * abs(inverse)
            if position < L:
                totals.residual -= abs2(entry) * inverse
    for n in range(len(row)):
        diagonal[n] -= abs2(row[n]) * inverse
        row[n] *= abs(inverse)
    diagonal[j] = -inverse
    totals.log_det -= math.log(abs(inverse))
    totals.work += 2 * (totals.size + L) * len(row)


@inner
def _load_gram_row(swept: Swept, j: int) -> None:
    if len(swept.gram):
        copy(swept.gram_row, swept.gram[j])
    else:
        fill(swept.gram_row, 0)
        for row in swept.Phi:
            _subtract(swept.gram_row, -np.conj(row[j]), row)
        swept.totals.work += swept.Phi.size


@inner
def _subtract(target: np.ndarray, factor: Any, row: np.ndarray) -> None:
    for n in range(len(row)):
        target[n] -= factor * row[n]


@inner
def copy(target: np.ndarray, source: np.ndarray) -> None:
    for n in range(len(target)):
        target[n] = source[n]


@inner
def fill(target: np.ndarray, value: Any) -> None:
    for n in range(len(target)):
        target[n] = value
