"""The operator interface, and the dense matrix. An operator never changes, so it can own what derives from it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from unfold.algebra import abs2, in_double, mean, or_one, product, rows_of, total
from unfold.machine.arithmetic import is_watched
from unfold.machine.memory import require_memory
from unfold.machine.stamps import Stamp

Value = TypeVar("Value")
LARGEST_BATCH = 2**14  # matrices for one call of the eigensolver, which is reported to fail on GPUs at twice that
RANK_CUT = 1e-6  # singular values below this share of the largest count as zero


@contextmanager
def lasting() -> Iterator[None]:
    """Outside inference mode, since what is kept now may later serve a backward pass."""
    tracking = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(tracking):
        yield


def once(function: Callable[..., Value]) -> Callable[..., Value]:
    """Keep with an operator what a method or function makes of it. What is made under a tracer is not kept."""

    @wraps(function)
    def kept(operator: "Operator", *arguments: Any) -> Value:
        key = (function.__name__, *arguments)
        if key in operator.derived:
            return operator.derived[key]
        if is_watched():
            return function(operator, *arguments)
        with lasting():
            return operator.derived.setdefault(key, function(operator, *arguments))

    return kept


class Rotation(NamedTuple):
    """The SVD A = U Phi, where Phi = diag(s) V^H has orthogonal rows."""

    U: "Operator"  # M x R
    Phi: "Operator"  # R x N, perhaps with one more row, of zeros


class Operator:
    """A linear map: `A(x)` takes (batch, snapshots, N) to (batch, snapshots, M), and `A.H` is its adjoint.

    A new kind defines those two, `to` and `dense`. All else follows from the dense form, unless it knows better.
    """

    shared = True  # by all vectors of a batch
    unit: Tensor | None = None  # (1 or batch, 1, 1 or N): what the user's columns were divided by

    def __init__(self, M: int, N: int, dtype: torch.dtype, device: torch.device) -> None:
        self.M, self.N, self.dtype, self.device = M, N, dtype, device
        self.real_dtype = {torch.complex64: torch.float32, torch.complex128: torch.float64}.get(dtype, dtype)
        self.derived: dict[tuple, Any] = {}
        self.weighted: dict[tuple, tuple[Stamp, Any]] = {}

    def __call__(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    @property
    def H(self) -> "Operator":
        raise NotImplementedError

    def to(self, where: torch.dtype | torch.device) -> "Operator":
        raise NotImplementedError

    def dense(self) -> Tensor:
        """(1 or batch, M, N)."""
        raise NotImplementedError

    def of_vectors(self, rows: Tensor | slice) -> "Operator":
        """The operator of some vectors of the batch."""
        return self

    def kept(self, name: object, modules: Sequence[nn.Module], derive: Callable[["Operator"], Value]) -> Value:
        """Like `once`, for what also depends on weights: it is derived anew whenever those have changed.

        What came from modules that no longer exist is dropped then too.
        """
        entry = self.weighted.get(key := (name, id(modules[0])))
        if entry is None or not entry[0].holds(modules):
            if is_watched():
                return derive(self)
            self.weighted = {other: own for other, own in [*self.weighted.items()] if not own[0].is_orphan()}
            with lasting():
                entry = Stamp(modules), derive(self)
            self.weighted[key] = entry
        return entry[1]

    def last_kept(self, name: object, module: nn.Module) -> Any:
        """Unchecked, for compiled code, which cannot check. None if there is nothing."""
        return self.weighted.get((name, id(module)), (None, None))[1]

    def forget(self, name: object, module: nn.Module) -> None:
        """While a module trains, since a stamp would miss the steps of a CUDA graph."""
        if not torch.compiler.is_compiling():
            self.weighted.pop((name, id(module)), None)

    @once
    def row_weight(self) -> Tensor:
        """(1 or batch, 1, M): the number of measurements that each row stands for. It is 1 before any rotation."""
        return torch.ones(1, 1, self.M, dtype=self.real_dtype, device=self.device)

    @once
    def measurements(self) -> Tensor:
        return total(self.row_weight())

    @once
    def column_energy(self) -> Tensor:
        return abs2(self.dense()).sum(1, keepdim=True)

    @once
    def row_energy(self) -> Tensor:
        """(1 or batch, 1, M). With orthogonal rows these are the squared singular values."""
        return total(abs2(self.dense())).mT

    @once
    def rank(self) -> Tensor:
        """Of an operator with orthogonal rows."""
        return total(self.row_energy() > 0).to(self.real_dtype)

    @once
    def load(self) -> Tensor:
        """Unknowns for each independent measurement, likewise."""
        return self.N / self.rank().clamp_min(1)

    @once
    def power_weights(self) -> Tensor:
        """Weights on |y|^2 that estimate the mean |x_n|^2 with every direction counting alike, likewise.

        The plain norm of y would follow the few strong directions of a matrix with a mean or a steep spectrum.
        """
        weights = (self.row_energy() > 0) / (self.row_energy() + 0.01 * self.load())
        return weights / or_one(total(weights * self.row_energy()))

    @once
    def normalised(self, each_column: bool) -> "Operator":
        """Scaled to ||A||_F^2 = N: as a whole, or to unit columns."""
        squares = abs2(in_double(self.dense())).sum(1, keepdim=True)
        squares = squares.where(squares > 0, squares.amax(-1, keepdim=True)) if each_column else mean(squares)
        unit = or_one(squares.sqrt().to(self.real_dtype))
        return Matrix(self.dense() / unit, unit)

    @once
    def rotation(self, trust_null_space: bool) -> Rotation:
        """The SVD, from the eigenvectors of the smaller Gram matrix in double precision: several times faster.

        What y holds outside the range of A is noise. But where rows are copies, their noise may be copied too, so that
        part of y counts only if A has full column rank, or with `trust_null_space`.
        """
        doubles = len(self.dense()) * (3 * self.M * self.N + 4 * min(self.M, self.N) ** 2)
        needed = doubles * (16 if self.dtype.is_complex else 8)
        require_memory(needed, f"the SVD of a {self.M}x{self.N} matrix", self.device)
        A, tall = in_double(self.dense()), self.M > self.N
        squares, vectors = map(torch.cat, zip(*map(torch.linalg.eigh, _smaller_grams(A))))
        kept = (squares > RANK_CUT**2 * squares[:, -1:]).unsqueeze(1)
        U = (A @ vectors * squares.clamp_min(1e-300).rsqrt().unsqueeze(1) if tall else vectors) * kept
        Phi, weight = U.mH @ A, kept.to(self.real_dtype)
        if tall or trust_null_space:  # one extra row stands for all of that part
            trusted = (total(weight) == total(self.column_energy() > 0)) | trust_null_space
            weight = torch.cat([weight, trusted * (self.M - total(weight))], -1)
            Phi = torch.nn.functional.pad(Phi, (0, 0, 0, 1))
        return Rotation(Matrix(U.to(self.dtype)), Matrix(Phi.to(self.dtype), self.unit, weight))

    @once
    def largest_square(self) -> Tensor:
        """||A||_2^2, or 1 for an operator of zeros."""
        return or_one(torch.cat([*map(torch.linalg.eigvalsh, _smaller_grams(self.dense()))])[:, -1:, None])


def _smaller_grams(A: Tensor) -> tuple[Tensor, ...]:
    return (A.mH @ A if A.shape[1] > A.shape[2] else A @ A.mH).split(LARGEST_BATCH)


class Matrix(Operator):
    """A dense A of shape (1 or batch, M, N)."""

    def __init__(self, A: Tensor, unit: Tensor | None = None, row_weight: Tensor | None = None) -> None:
        super().__init__(A.shape[1], A.shape[2], A.dtype, A.device)
        self._A, self.unit, self._row_weight, self.shared = A, unit, row_weight, len(A) == 1

    def __call__(self, x: Tensor) -> Tensor:
        return product(self._A, x)

    @property
    @once
    def H(self) -> Operator:
        return Matrix(self._A.mH.resolve_conj())

    @once
    def to(self, where: torch.dtype | torch.device) -> Operator:
        A = self._A.to(where)
        return self if A is self._A else Matrix(A, self.unit, self.row_weight().to(A.real))

    def dense(self) -> Tensor:
        return self._A

    def of_vectors(self, rows: Tensor | slice) -> Operator:
        if self.shared:
            return self
        return Matrix(rows_of(self._A, rows), rows_of(self.unit, rows), rows_of(self._row_weight, rows))

    def row_weight(self) -> Tensor:
        return super().row_weight() if self._row_weight is None else self._row_weight
