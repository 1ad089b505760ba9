"""What the fused layers share: how their arrays are laid out, and how a batch is run through them.

Everything is real. A vector has D channels: one for each snapshot or, if complex, for each of its two parts.
Channels are padded with zeros to whole SIMD registers. A complex matrix is the real one of twice its size.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor

from unfold.kernels.numba_tools import attempt, stage
from unfold.kernels.threads import has_small_products, share

PADDING = 32
SMALL_PRODUCT, ROWS = 10**6, 256  # multiplications; and a tile's rows for larger ones
MOST_ROWS, MOST_WORK = 1024, 2**35  # for one call of a kernel, between which Ctrl-C is noticed


class Answers(NamedTuple):
    """In the user's units. A field that the method lacks, or that was not asked for, has a second axis of length 0."""

    x: np.ndarray  # (batch, snapshots, N); kernels see it as real
    x_var: np.ndarray  # (batch, copies, N)
    nonzero: np.ndarray
    figures: np.ndarray  # (FIGURES, batch), in double precision

    def residual_energies(self) -> np.ndarray:
        return self.figures[RESIDUAL] * self.figures[UNIT] ** 2


# Of each vector. The last three are in the layers' units: those of y / unit, and of A with unit columns.
FIGURES = UNIT, ITERATIONS, SETTLED, NOISE_VAR, RESIDUAL, WHOLE = range(6)


def padded(array: Tensor) -> np.ndarray:
    """With zeros along its last axis, in fresh memory, which torch aligns with the cache lines."""
    ends = 0, -array.shape[-1] % PADDING
    return torch.nn.functional.pad(array.detach(), ends).clone(memory_format=torch.contiguous_format).numpy()


def real_form(A: Tensor, interleaved: bool = False) -> np.ndarray:
    """W such that x W is A x, for A (M, N). An `interleaved` x is the user's: unpadded, each entry whole."""
    blocks = [[A.real, A.imag], [-A.imag, A.real]] if A.is_complex() else [[A]]
    W = torch.stack([torch.stack([block.T for block in row], 1) for row in blocks])  # (parts, N, parts, M)
    W = W.transpose(0, 1) if interleaved else torch.nn.functional.pad(W, (0, 0, 0, 0, 0, -A.shape[1] % PADDING))
    return padded(W).reshape(W.shape[0] * W.shape[1], -1)


def stacked(matrices: list[np.ndarray]) -> np.ndarray:
    return torch.stack([*map(torch.from_numpy, matrices)]).numpy()


def is_small(W: np.ndarray) -> bool:
    return 16 * W.size <= SMALL_PRODUCT and has_small_products()


def places(W: np.ndarray, snapshots: int) -> int:
    """The vectors in a tile: few enough for BLAS to skip rearranging a small W, or else enough to pay for that."""
    return max(1, (min(64, SMALL_PRODUCT // W.size // 4 * 4) if is_small(W) else ROWS) // snapshots)


def run(
    solve: Callable[[np.ndarray, Answers, int, int], None],
    y: np.ndarray,
    N: int,
    copies: tuple[int, int],
    cost: int,
    incidental: bool = False,
) -> Answers | None:
    """`solve(y, answers, first, last)` over y (batch, snapshots, M), or None if its kernel is not worth compiling yet.

    `copies` are those of x_var and nonzero, and `cost` is a vector's multiplications.
    """
    (batch, L, _), real = y.shape, y.real.dtype
    x, x_var, nonzero = np.empty((batch, L, N), y.dtype), *(np.empty((batch, count, N), real) for count in copies)
    answers = Answers(x.view(real), x_var, nonzero, np.empty((len(FIGURES), batch)))
    work = partial(solve, (y if y.flags.carray else y.copy()).view(real), answers)
    at_once = max(1, min(MOST_ROWS // L, MOST_WORK // cost))
    done = attempt(lambda: share(work, batch, cost, at_once), 0 if incidental else x.size)
    return answers._replace(x=x) if done else None


@numba.njit
def zeros(shape: tuple[int, int, int, int], like: np.ndarray) -> np.ndarray:
    """Aligned with the cache lines."""
    size = shape[0] * shape[1] * shape[2] * shape[3]
    flat = np.zeros(size + 16, like.dtype)
    skip = (64 - np.int64(flat.ctypes.data) % 64) % 64 // flat.itemsize
    return flat[skip : skip + size].reshape(shape)


@stage
def size_of(y: np.ndarray) -> float:
    """The sum of one vector's magnitudes, or 1. Over that, no square can overflow."""
    size = 0.0
    for snapshot in range(len(y)):
        for m in range(y.shape[1]):
            size += abs(y[snapshot, m])
    return size if size != 0 else 1.0


@stage
def write_x(x: np.ndarray, unit: Any, column_scale: np.ndarray, answer: np.ndarray) -> None:
    """From channels to one vector of the answers."""
    parts = len(x) // len(answer)
    for snapshot in range(len(answer)):
        out, real, imaginary = answer[snapshot], x[parts * snapshot], x[parts * snapshot + parts - 1]
        if parts == 1:
            for n in range(len(out)):
                out[n] = real[n] * unit * column_scale[n]
        else:
            for n in range(len(out) // 2):
                out[2 * n], out[2 * n + 1] = real[n] * unit * column_scale[n], imaginary[n] * unit * column_scale[n]
