"""One support S and the Gaussian posterior on it, kept up to date by pivots while columns come and go.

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

from unfold.kernels.numba_tools import BARE

EMPTY = -1
TOTALS = np.dtype([(name, float) for name in ("ridge", "size", "energy", "residual", "log_det", "work")])

inner: Any = njit(fastmath=True, **BARE)


class Support(NamedTuple):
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
def add(support: Support, slot: int, j: int) -> None:
    """Put column j into an empty slot, unless rounding has made it depend on the support."""
    if not support.diagonal[j] > 0:
        return
    table, L = support.table, len(support.correlations)
    row, gram_row = table[L + slot], support.gram_row
    _load_gram_row(support, j)
    copy(row, gram_row)
    for other, i in enumerate(support.slots):
        if i != EMPTY:
            _subtract(row, gram_row[i], table[L + other])
    for other, i in enumerate(support.slots):
        if i != EMPTY:
            row[i] = np.conj(table[L + other, j])
    _pivot(support, row, j)
    support.slots[slot] = j
    support.totals.size += 1


@inner
def remove(support: Support, slot: int) -> None:
    j, support.slots[slot] = support.slots[slot], EMPTY
    support.totals.size -= 1
    _pivot(support, support.table[len(support.correlations) + slot], j)


@inner
def rebuild(support: Support, slots: np.ndarray, ridge: float) -> None:
    """Start afresh with these columns, which also sheds the rounding errors of earlier pivots."""
    totals = support.totals
    totals.ridge, totals.size, totals.residual, totals.log_det = ridge, 0, totals.energy, 0
    fill(support.diagonal, 1 + ridge)
    for snapshot in range(len(support.correlations)):
        copy(support.table[snapshot], support.correlations[snapshot])
    copy(support.spare_slots, slots)
    fill(support.slots, EMPTY)
    for slot, j in enumerate(support.spare_slots):
        if j != EMPTY:
            add(support, slot, j)


@inner
def _pivot(support: Support, row: np.ndarray, j: int) -> None:
    """Eliminate entry j, whose `row` is in no filled slot, from all the others."""
    diagonal, totals, L = support.diagonal, support.totals, len(support.correlations)
    inverse = 1 / diagonal[j]
    for position in range(len(support.table)):
        if position < L or support.slots[position - L] != EMPTY:
            other, entry = support.table[position], support.table[position, j]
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
def _load_gram_row(support: Support, j: int) -> None:
    if len(support.gram):
        copy(support.gram_row, support.gram[j])
    else:
        fill(support.gram_row, 0)
        for m in range(len(support.Phi)):
            _subtract(support.gram_row, -np.conj(support.Phi[m, j]), support.Phi[m])
        support.totals.work += support.Phi.size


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
