"""`recover` keeps the last matrix with all that derives from it, since simulators call it with one vector at a time."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from unfold.errors import require
from unfold.inputs import require_finite, same_values
from unfold.operators.base import Matrix, Operator, lasting
from unfold.recovery import default
from unfold.recovery.intercept import without_constant
from unfold.solving.result import Result, shaped

MOST_ENTRIES = 2**24  # of a matrix that is kept
FEW_NUMBERS = 2**13  # in y, for which the checks of the door would cost as much as the work


class Last(NamedTuple):
    given: Tensor  # a copy
    wanted: tuple  # the other arguments of `seen`
    operator: Operator
    array: np.ndarray | None  # `given`, if that is the operator itself and on the CPU


_last: Last | None = None


def forget() -> None:
    global _last
    _last = None


def seen(A: Tensor, intercept: bool, device: torch.device, dtype: torch.dtype) -> Operator:
    """The user's matrices (1 or batch, M, N) as the solvers see them."""
    return Matrix((without_constant(A.mT).mT if intercept else A).to(device, dtype).contiguous())


def operator_for(A: Tensor, intercept: bool, device: torch.device, dtype: torch.dtype) -> Operator:
    """The last call's operator if this matrix equals that one, so that no check and no SVD is repeated."""
    global _last
    last, wanted = _last, (A.dtype, A.device, intercept, device, dtype)
    if last is not None and last.wanted == wanted and same_values(last.given, A):
        return last.operator
    require_finite(A, "A")
    with lasting():
        A = A.resolve_conj().clone() if (small := A.numel() <= MOST_ENTRIES) else A
        operator = seen(A, intercept, device, dtype)
    require(operator.dense().any(), "every column of A is constant" if intercept else "A is all zeros")
    if small:
        plain = A.is_cpu and device.type == "cpu" and A.dtype == dtype and not intercept
        _last = Last(A, wanted, operator, A[0].numpy() if plain else None)
    return operator


def again(A: Any, y: Any, noise_var: Any, joint: bool) -> Result | None:
    """The default answer to a few vectors on the last matrix, or None if anything is out of the ordinary."""
    last, A, y = _last, _array(A), _array(y)
    if last is None or last.array is None or A is None or y is None or not A.dtype == y.dtype == last.array.dtype:
        return None
    if not (A.shape == last.array.shape and y.ndim > joint and y.shape[-1] == len(A) and 0 < y.size <= FEW_NUMBERS):
        return None
    if not (noise_var is None or (isinstance(noise_var, float) and 0 <= noise_var < np.inf)) or (last.array != A).any():
        return None
    batch = y.reshape(-1, y.shape[-2] if joint else 1, len(A))
    fields = default.shortcut(last.operator, batch, np.array([] if noise_var is None else [noise_var]))
    return shaped(fields, y.shape[:-1], y.shape[: -1 - joint]) if fields and all(fields["final"]) else None


def _array(value: Any) -> np.ndarray | None:
    if type(value) is Tensor and value.is_cpu and value.layout == torch.strided and value.element_size() > 2:
        return value.numpy(force=True)
    return value if type(value) is np.ndarray else None
