"""One support S and the Gaussian posterior on it, kept up to date by pivots while columns come and go.

With unit columns Phi, G = Phi^H Phi and H = G_SS + ridge I, it holds

    table[places[i]]  for a column i of the support, row i of H^-1 G_S: off the support and of -H^-1 on it
    table[:L]         for each of the L snapshots, residual^H Phi off the support and conj(mean) on it
    diagonal          ridge + G_jj - G_jS H^-1 G_Sj off the support, and -(H^-1)_jj on it

so that `diagonal` is negative just on the support. A change of one column is one pivot, and costs |S| N.

Rows are taken by index throughout: iterating over them hides from Numba that they are contiguous.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import njit

from unfold.kernels.floats import abs2
from unfold.kernels.numba_tools import BARE

EMPTY = -1
TOTALS = np.dtype([("size", np.int64), *((name, float) for name in ("ridge", "energy", "residual", "log_det", "work"))])

inner: Any = njit(fastmath=True, **BARE)
inlined: Any = njit(fastmath=True, forceinline=True, **BARE)  # a call passes a `Support` as some 70 numbers


class Support(NamedTuple):
    """Rows are W long: N entries, and zeros up to a length that the processor's vectors divide."""

    N: int
    Phi: np.ndarray  # (M, N)
    gram: np.ndarray  # (N, W), or (0, W) if its rows are to be computed when they are needed
    correlations: np.ndarray  # (L, W): y^H Phi
    slots: np.ndarray  # the column in each, or EMPTY
    totals: Any  # a record of TOTALS: ||y||^2, that less mean^H H mean, log det H, and the multiplications so far
    table: np.ndarray  # (L + slots, W)
    diagonal: np.ndarray  # (W,)
    columns: np.ndarray  # those of the support, in the order of their rows in the table
    places: np.ndarray  # (N,): the row of each of those
    spare_row: np.ndarray  # scratch


@inlined
def add(support: Support, slot: int, j: int) -> None:
    """Put column j into an empty slot, unless rounding has made it depend on the support."""
    if not support.diagonal[j] > 0:
        return
    table, L, size = support.table, len(support.correlations), support.totals.size
    row, gram_row = table[L + size], support.spare_row
    _load_gram_row(support, j)
    copy(row, gram_row)
    for other in range(size):
        _subtract(row, gram_row[support.columns[other]], table[L + other])
    for other in range(size):
        row[support.columns[other]] = np.conj(table[L + other, j])
    _pivot(support, row, j)
    support.slots[slot], support.columns[size], support.places[j] = j, j, L + size
    support.totals.size += 1


@inlined
def remove(support: Support, slot: int) -> None:
    """The table's last row fills the gap."""
    support.totals.size -= 1
    table, L, size, j = support.table, len(support.correlations), support.totals.size, support.slots[slot]
    gap, last = support.places[j], support.columns[size]
    copy(support.spare_row, table[gap])
    copy(table[gap], table[L + size])
    support.slots[slot], support.columns[gap - L], support.places[last] = EMPTY, last, gap
    _pivot(support, support.spare_row, j)


@inner
def rebuild(support: Support, slots: np.ndarray, ridge: float) -> None:
    """Start afresh with these columns, which also sheds the rounding errors of earlier pivots."""
    totals = support.totals
    totals.ridge, totals.size, totals.residual, totals.log_det = ridge, 0, totals.energy, 0
    for n in range(len(support.diagonal)):
        support.diagonal[n] = (1 + ridge) * (n < support.N)
    for snapshot in range(len(support.correlations)):
        copy(support.table[snapshot], support.correlations[snapshot])
    for slot in range(len(support.slots)):
        j, support.slots[slot] = slots[slot], EMPTY
        if j != EMPTY:
            add(support, slot, j)


@inlined
def _pivot(support: Support, row: np.ndarray, j: int) -> None:
    """Eliminate entry j from the rows in use, of which its own `row` is none."""
    table, diagonal, totals, L = support.table, support.diagonal, support.totals, len(support.correlations)
    inverse = 1 / diagonal[j]
    for snapshot in range(L):
        totals.residual -= abs2(table[snapshot, j]) * inverse
    for other in range(L + totals.size):
        entry = table[other, j]
        _subtract(table[other], entry * inverse, row)
        table[other, j] = entry * abs(inverse)
    for n in range(len(row)):
        diagonal[n] -= abs2(row[n]) * inverse
        row[n] *= abs(inverse)
    diagonal[j] = -inverse
    totals.log_det -= math.log(abs(inverse))
    totals.work += 2 * (totals.size + L) * support.N


@inlined
def _load_gram_row(support: Support, j: int) -> None:
    if len(support.gram):
        copy(support.spare_row, support.gram[j])
    else:
        fill(support.spare_row, 0)
        for m in range(len(support.Phi)):
            _subtract(support.spare_row, -np.conj(support.Phi[m, j]), support.Phi[m])
        support.totals.work += support.Phi.size


@inlined
def _subtract(target: np.ndarray, factor: Any, row: np.ndarray) -> None:
    for n in range(len(row)):
        target[n] -= factor * row[n]


@inlined
def copy(target: np.ndarray, source: np.ndarray) -> None:
    for n in range(len(target)):
        target[n] = source[n]


@inlined
def fill(target: np.ndarray, value: Any) -> None:
    for n in range(len(target)):
        target[n] = value
