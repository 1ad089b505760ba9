"""Operators that are made of smaller ones, and expanded only for a layer that asks for the dense form."""

import math
from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from unfold.operators.base import Matrix, Operator, once


class Kronecker(Operator):
    """One matrix along each axis of an array, which is flattened row by row: from a `grid` to a `shape`."""

    def __init__(self, factors: Sequence[Tensor]) -> None:
        self.factors = tuple(factors)
        self.shape, self.grid = zip(*(factor.shape for factor in factors))
        super().__init__(math.prod(self.shape), math.prod(self.grid), factors[0].dtype, factors[0].device)

    def __call__(self, x: Tensor) -> Tensor:
        lead = x.dim() - 1
        x = x.unflatten(-1, self.grid)
        for factor in self.factors:  # each product moves the axis that it transforms to the end
            x = torch.tensordot(x, factor.to(x.dtype), ([lead], [1]))
        return x.flatten(lead)

    @property
    def H(self) -> "Kronecker":
        return Kronecker([factor.mH for factor in self.factors])

    def to(self, where: torch.dtype | torch.device) -> "Kronecker":
        return Kronecker([factor.to(where) for factor in self.factors])

    def dense(self) -> Tensor:
        return reduce(torch.kron, (factor.contiguous() for factor in self.factors))[None]


class Composed(Operator):
    """`outer` after `inner`, such as a sensing matrix after a dictionary. The inner one is never expanded."""

    def __init__(self, outer: Operator, inner: Operator) -> None:
        super().__init__(outer.M, inner.N, outer.dtype, outer.device)
        self.outer, self.inner, self.shared = outer, inner, outer.shared and inner.shared

    def __call__(self, x: Tensor) -> Tensor:
        return self.outer(self.inner(x))

    @property
    def H(self) -> Operator:
        return Composed(self.inner.H, self.outer.H)

    @once
    def to(self, where: torch.dtype | torch.device) -> Operator:
        outer = self.outer.to(where)
        return self if outer is self.outer else Composed(outer, self.inner.to(where))

    @once
    def dense(self) -> Tensor:
        return self.inner.H(self.outer.dense().conj()).conj().resolve_conj()

    def of_vectors(self, rows: Tensor | slice) -> Operator:
        return self if self.shared else Composed(self.outer.of_vectors(rows), self.inner.of_vectors(rows))


def sensing(A: Tensor, dictionary: Operator | None) -> Operator:
    """What takes the coefficients to y, for A (1 or batch, M, signal length)."""
    return Matrix(A) if dictionary is None else Composed(Matrix(A), dictionary)
