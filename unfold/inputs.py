"""The door: users' arrays and devices are checked here, once, and nowhere further in."""

import math
import re
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unfold.errors import InputError, require
from unfold.limits import SMALL_JOB, available_memory, require_memory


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
    if value.numel() and (value.is_floating_point() or value.is_complex()):
        parts = torch.view_as_real(value.resolve_conj()) if value.is_complex() else value
        # A finite sum settles it without a mask as large as the input.
        require(parts.sum().isfinite() or parts.isfinite().all(), f"{name} contains NaN or infinity")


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


def require_served(device: torch.device, what: str) -> None:
    """Other devices, such as Apple's GPUs, lack the double precision that the solvers need."""
    require(device.type in ("cpu", "cuda"), f"{what} is on {device}, but only cpu and cuda work: move it with .cpu()")


def pick_device(name: str | torch.device) -> torch.device:
    """The device of that name. "auto" is a GPU if there is one that this build of torch can use."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() and _has_kernels(torch.cuda.current_device()) else "cpu"
    kind, _, index = str(name).partition(":")
    require(kind in ("cpu", "cuda") and (not index or index.isdigit()), f"unknown device {name!r}: use cpu or cuda")
    if kind == "cpu":
        return torch.device("cpu")
    require(int(index or 0) < torch.cuda.device_count(), f"device {name} is not available on this machine")
    card = int(index) if index else torch.cuda.current_device()
    require(
        _has_kernels(card), f"torch {torch.__version__} has no kernels for {name}: install another build, or use cpu"
    )
    return torch.device("cuda", card)


def _has_kernels(card: int) -> bool:
    """Machine code (sm) serves the later cards of its generation, and PTX (compute) all later ones."""
    major, minor = torch.cuda.get_device_capability(card)
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))  # none under ROCm
    older = [(kind, int(first)) for kind, first, second in builds if (int(first), int(second)) <= (major, minor)]
    return not builds or any(kind == "compute" or generation == major for kind, generation in older)


def chunk_size(bytes_per_vector: int, device: torch.device, what: str, vectors: float = math.inf) -> int:
    """How many of the `vectors` to process at once.

    On a CPU that is near the size of the cache, but enough for large matrix products. On a GPU it is up to a quarter
    of the free memory, in steps of two, so that the size does not change from call to call.
    """
    require_memory(bytes_per_vector, what, device)
    if device.type == "cuda":
        small = vectors * bytes_per_vector <= SMALL_JOB
        budget = SMALL_JOB if small else min(2**34, 2 ** available_memory(str(device)).bit_length() // 8)
        return max(1, budget // bytes_per_vector)
    _keep_freed_memory()
    per_thread = max(2**25 // bytes_per_vector, min(256, 2**26 // bytes_per_vector))
    return max(1, per_thread * min(torch.get_num_threads(), 8))


@cache
def _keep_freed_memory() -> None:
    """Once glibc has freed a block this large, it reuses smaller ones instead of faulting in new pages for each."""
    torch.empty(2**25 - 2**14, dtype=torch.uint8)
