"""An unknown constant in y, with a flat prior: it is projected out before any solver runs, and estimated afterwards."""

import math

from torch import Tensor

from unfold.algebra import abs2, epsilon, in_double


def without_constant(vectors: Tensor) -> Tensor:
    """(..., M) as (..., M - 1): its coordinates in an orthonormal basis of all that is orthogonal to a constant.

    Subtracting the mean would leave M rows with one redundant, and noise that is not white. A Householder reflection
    turns the constant into the last row instead. A vector that is constant up to its rounding becomes exactly 0.
    """
    centred = in_double(vectors) - in_double(vectors).mean(-1, keepdim=True)
    rounding = epsilon(vectors if vectors.is_floating_point() or vectors.is_complex() else centred)
    varies = abs2(centred).sum(-1, keepdim=True) > (2 * rounding) ** 2 * abs2(in_double(vectors)).sum(-1, keepdim=True)
    return varies * (centred[..., :-1] - centred[..., -1:] / (1 + math.sqrt(vectors.shape[-1])))


def intercept_of(A: Tensor, y: Tensor, x: Tensor, joint: bool) -> Tensor:
    """The mean of y - A x, for each vector and snapshot."""
    column_means = in_double(A).mean(-2, keepdim=joint).to(x.device)
    return (in_double(y).mean(-1) - (column_means * in_double(x)).sum(-1)).to(x.dtype)
