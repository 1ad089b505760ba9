"""Small tensor helpers that treat real and complex data alike. Vectors lie along the last axis."""

from typing import Any, TypeVar

import torch
from torch import Tensor

from unfold.machine import onednn

Tree = TypeVar("Tree")


def abs2(z: Tensor) -> Tensor:
    """|z|^2, without the square root whose gradient is NaN at 0."""
    return torch.addcmul(z.real * z.real, z.imag, z.imag) if z.is_complex() else z * z


def pooled(value: Tensor) -> Tensor:
    """Mean over the snapshots: (batch, snapshots, K) to (batch, 1, K)."""
    return value if value.shape[1] == 1 else value.mean(1, keepdim=True)


def energy(z: Tensor) -> Tensor:
    """|z|^2 averaged over the snapshots."""
    return pooled(abs2(z))


def total(value: Tensor) -> Tensor:
    return value.sum(-1, keepdim=True)


def mean(value: Tensor) -> Tensor:
    return value.mean(-1, keepdim=True)


def squared_length(z: Tensor, dim: int) -> Tensor:
    """The sum of |z|^2 along `dim`, which is kept. For real rows that takes one pass over memory."""
    if z.is_complex() or dim != -1:
        return abs2(z).sum(dim, keepdim=True)
    return torch.linalg.vector_norm(z, dim=dim, keepdim=True).square()


def squared_norm(z: Tensor) -> Tensor:
    """||z||^2 averaged over the snapshots, as (batch, 1, 1)."""
    return pooled(squared_length(z, -1))


def reals_per_entry(z: Tensor) -> int:
    """Real numbers per coordinate of z: the snapshots, twice over if complex."""
    return z.shape[1] * (2 if z.is_complex() else 1)


def product(A: Tensor, x: Tensor) -> Tensor:
    """A x for A (1 or batch, M, N) and x (batch, snapshots, N). A shared matrix takes one large product."""
    if A.shape[0] > 1:
        return x @ A.mT
    if onednn.suits(A, x):
        return onednn.product(A.squeeze(0), x)  # the gradient of A[0] would be a copy
    return (x.flatten(0, -2) @ A[0].mT).unflatten(0, x.shape[:-1])  # torch folds the batch only for some strides


def weighted_sums(weights: Tensor, value: Tensor) -> Tensor:
    """`product` for a few rows of weights. A compiler fuses sums with their neighbours, but not matrix products."""
    if torch.compiler.is_compiling():
        return torch.cat([total(row * value) for row in weights.split(1, 1)], -1)
    return product(weights, value)


def in_double(z: Tensor) -> Tensor:
    """z in double precision."""
    return z.to(torch.promote_types(z.dtype, torch.float64))


def epsilon(z: Tensor) -> float:
    return torch.finfo(z.dtype).eps


def or_one(value: Tensor) -> Tensor:
    """A safe divisor: zeros become ones."""
    return torch.where(value == 0, 1, value)


def rows_of(tree: Tree, rows: Tensor | slice) -> Tree:
    """The given vectors of a tensor, or of every tensor in nested named tuples. An axis of length 1 is shared."""
    node: Any = tree
    if isinstance(node, Tensor) and len(node) > 1:
        node = node[rows] if isinstance(rows, slice) else node.index_select(0, rows)
    elif isinstance(node, tuple):
        node = type(node)(*(rows_of(field, rows) for field in node))
    return node
