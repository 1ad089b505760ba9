"""A matrix with everything that solvers derive from it, each computed once."""

from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from unfold.algebra import abs2, mean, nonzero, rows_of, total, wide
from unfold.limits import require_memory

Value = TypeVar("Value")
LARGEST_BATCH = 2**14  # matrices for one call of the eigensolver, which is reported to fail on GPUs at twice that
RANK_CUT = 1e-6  # singular values below this share of the largest count as zero


def once(method: Callable[..., Value]) -> Callable[..., Value]:
    """Remember with a matrix what a method or function makes of it. What a compiler traces is not kept."""

    @wraps(method)
    def remembered(self: "Matrix", *arguments: Any) -> Value:
        key = (method.__name__, *arguments)
        if key in self.derived:
            return self.derived[key]
        value = method(self, *arguments)
        if not torch.compiler.is_compiling():
            self.derived[key] = value
        return value

    return remembered


class Rotation(NamedTuple):
    """The SVD A = U Phi, where Phi = diag(s) V^H has orthogonal rows."""

    U_adjoint: Tensor  # (1 or batch, R, M)
    Phi: "Matrix"  # (1 or batch, R, N), perhaps with one more row, of zeros


class Matrix:
    """A of shape (1 or batch, M, N).

    `unit` (1 or batch, 1, 1 or N) is what the user's columns were divided by. `row_weight` (1 or batch, 1, M) is the
    number of measurements that each row stands for: 1, except after a rotation.
    """

    def __init__(self, A: Tensor, unit: Tensor | None = None, row_weight: Tensor | None = None) -> None:
        self.A = A
        self.M, self.N = A.shape[-2:]
        self.unit = unit
        self.row_weight = A.real.new_ones(1, 1, self.M) if row_weight is None else row_weight
        self.derived: dict[tuple, Any] = {}

    @property
    def shared(self) -> bool:
        return len(self.A) == 1

    def rows(self, rows: Tensor | slice) -> "Matrix":
        """The matrices of some vectors of the batch."""
        if self.shared:
            return self
        return Matrix(rows_of(self.A, rows), rows_of(self.unit, rows), rows_of(self.row_weight, rows))

    @once
    def to(self, dtype: torch.dtype) -> "Matrix":
        if dtype == self.A.dtype:
            return self
        return Matrix(self.A.to(dtype), self.unit, self.row_weight.to(dtype.to_real()))

    @once
    def adjoint(self) -> Tensor:
        return self.A.mH.resolve_conj()

    @once
    def column_energy(self) -> Tensor:
        return abs2(self.A).sum(1, keepdim=True)

    @once
    def row_energy(self) -> Tensor:
        """(1 or batch, 1, M). For a rotated matrix these are the squared singular values."""
        return total(abs2(self.A)).mT

    @once
    def measurements(self) -> Tensor:
        return total(self.row_weight)

    @once
    def rank(self) -> Tensor:
        """The rank of a rotated matrix."""
        return total(self.row_energy() > 0).to(self.row_weight.dtype)

    @once
    def row_sums(self) -> Tensor:
        """Weights (1 or batch, 3, M) that sum over a rotated matrix's measurements, its energy and its rank."""
        squares = self.row_energy()
        return torch.cat([self.row_weight.expand_as(squares), squares, (squares > 0).to(squares.dtype)], 1)

    @once
    def normalised(self, each_column: bool) -> "Matrix":
        """Scaled to ||A||_F^2 = N: as a whole, or to unit columns."""
        squares = abs2(wide(self.A)).sum(1, keepdim=True)
        squares = squares.where(squares > 0, squares.amax(-1, keepdim=True)) if each_column else mean(squares)
        unit = nonzero(squares.sqrt().to(self.row_weight.dtype))
        return Matrix(self.A / unit, unit)

    @once
    def rotation(self, trust_null_space: bool) -> Rotation:
        """The SVD, from the eigenvectors of the smaller Gram matrix in double precision: several times faster.

        What y holds outside the range of A is noise. But where rows are copies, their noise may be copied too, so that
        part of y counts only if A has full column rank, or with `trust_null_space`.
        """
        doubles = 3 * self.M * self.N + 4 * min(self.M, self.N) ** 2
        needed = len(self.A) * doubles * (16 if self.A.is_complex() else 8)
        require_memory(needed, f"the SVD of a {self.M}x{self.N} matrix", self.A.device)
        A, tall = wide(self.A), self.M > self.N
        grams = (A.mH @ A if tall else A @ A.mH).split(LARGEST_BATCH)
        squares, vectors = map(torch.cat, zip(*map(torch.linalg.eigh, grams)))
        kept = (squares > RANK_CUT**2 * squares[:, -1:]).unsqueeze(1)
        U = (A @ vectors * squares.clamp_min(1e-300).rsqrt().unsqueeze(1) if tall else vectors) * kept
        Phi, weight = U.mH @ A, kept.to(self.row_weight.dtype)
        if tall or trust_null_space:  # one extra row stands for all of that part
            trusted = (total(weight) == total(self.column_energy() > 0)) | trust_null_space
            weight = torch.cat([weight, trusted * (self.M - total(weight))], -1)
            Phi = torch.nn.functional.pad(Phi, (0, 0, 0, 1))
        return Rotation(U.mH.resolve_conj().to(self.A.dtype), Matrix(Phi.to(self.A.dtype), self.unit, weight))

    @once
    def largest_square(self) -> Tensor:
        """||A||_2^2, or 1 for a matrix of zeros."""
        A = self.A if self.M <= self.N else self.A.mH
        squares = [torch.linalg.eigvalsh(grams) for grams in (A @ A.mH).split(LARGEST_BATCH)]
        return nonzero(torch.cat(squares)[:, -1:, None])
