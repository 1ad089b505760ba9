"""The door: users' arrays are checked here, once, and nowhere further in."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from unfold.errors import InputError, require
from unfold.machine.arithmetic import is_watched
from unfold.machine.devices import require_served
from unfold.machine.memory import require_memory


def as_tensor(value: Any, name: str) -> Tensor:
    """A tensor that shares the memory of `value` where it can. SciPy's and torch's sparse matrices become dense."""
    if isinstance(value, Tensor):
        require_served(value.device, name)
        return value if value.layout == torch.strided else value.to_dense()
    if hasattr(value, "toarray"):
        require_memory(8 * np.prod(value.shape, dtype=float), f"the dense form of {name}")
        value = value.toarray()
    require(not np.ma.is_masked(value), f"{name} has masked entries")
    try:
        array = np.asarray(value)
        if array.dtype == object and hasattr(value, "infer_objects"):  # a pandas table whose columns differ in type
            array = _table_of_numbers(value, name).reshape(array.shape)
        array = np.require(array, array.dtype.newbyteorder("="), "W")
        return torch.from_numpy(array if min(array.strides, default=0) >= 0 else array.copy())
    except InputError:
        raise
    except (TypeError, ValueError):
        raise InputError(f"{name} must be a rectangular array of numbers, not {type(value).__name__}") from None


def _table_of_numbers(table: Any, name: str) -> np.ndarray:
    """A pandas table or column in double precision. Booleans become 0 and 1, and missing values NaN."""
    table = (table if table.ndim == 2 else table.to_frame()).infer_objects()
    for column, dtype in table.dtypes.items():
        require(dtype.kind in "biufc", f"column {column!r} of {name} holds {dtype} values, not numbers")
    is_complex = any(dtype.kind == "c" for dtype in table.dtypes)
    return table.to_numpy(complex if is_complex else float, na_value=np.nan)


def require_finite(value: Tensor, name: str) -> None:
    if _suits_numpy(value) and value.numel() <= 2**12 and not is_watched():
        require(np.isfinite(value.numpy(force=True)).all(), f"{name} contains NaN or infinity")
    elif value.numel() and (value.is_floating_point() or value.is_complex()):
        parts = torch.view_as_real(value.resolve_conj()) if value.is_complex() else value
        # A finite sum settles it without a mask as large as the input.
        require(parts.sum().isfinite() or parts.isfinite().all(), f"{name} contains NaN or infinity")


def same_values(one: Tensor, other: Tensor) -> bool:
    return np.array_equal(one.numpy(force=True), other.numpy(force=True)) if _suits_numpy(one) else one.equal(other)


def _suits_numpy(value: Tensor) -> bool:
    """NumPy looks at an array several times sooner than torch."""
    return value.is_cpu and value.dtype in (torch.float32, torch.float64, torch.complex64, torch.complex128)


def working_dtype(y: Tensor, A: Tensor, is_complex: bool = False) -> torch.dtype:
    """The precision of y, or else of A, and at least single. Complex if anything is."""
    inexact = [value for value in (y, A) if value.is_floating_point() or value.is_complex()]
    dtype = torch.promote_types(inexact[0].real.dtype, torch.float32) if inexact else torch.float64
    return torch.promote_types(dtype, torch.complex64) if is_complex or y.is_complex() or A.is_complex() else dtype


def as_batch(y: Tensor, M: int, joint: bool) -> Tensor:
    """y as (batch, snapshots, M)."""
    form = "(..., snapshots, M)" if joint else "(..., M)"
    fits = y.dim() > joint and y.shape[-1] == M and (not joint or y.shape[-2] > 0)
    if not fits:
        hint = "; vectors must be its rows, so transpose it" if y.dim() > 1 and y.shape[-2] == M else ""
        raise InputError(f"y must be {form} with M = {M}, the rows of A, but it is {tuple(y.shape)}{hint}")
    return y.reshape(-1, y.shape[-2] if joint else 1, M)
