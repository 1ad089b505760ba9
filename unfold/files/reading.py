"""From `FILE` or `FILE:NAME` to a checked array."""

import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from unfold.errors import InputError, require
from unfold.files.binary import read_hdf5, read_mat, read_npy, read_npz, read_torch
from unfold.files.text import DELIMITERS, read_text, read_workbook
from unfold.machine.memory import require_memory

# Each takes a path and a name, and returns the array as it is stored, dense or sparse.
READERS: dict[str, Callable[[Path, str | None], Any]] = {
    ".npy": read_npy,
    ".npz": read_npz,
    ".mat": read_mat,
    **dict.fromkeys(DELIMITERS, read_text),
    ".xlsx": read_workbook,
    **dict.fromkeys((".pt", ".pth"), read_torch),
    **dict.fromkeys((".h5", ".hdf5"), read_hdf5),
}


def split_spec(spec: str | Path) -> tuple[Path, str | None]:
    """Split `FILE` or `FILE:NAME`. A colon starts a name only after a known suffix, and if no file is so called."""
    text = os.path.expanduser(spec)  # noqa: PTH111 (Path.expanduser raises on a file named "~draft.csv")
    named = re.fullmatch(rf"(.+({'|'.join(map(re.escape, READERS))})):(.*)", text, re.IGNORECASE)
    if named and not Path(text).exists():
        return Path(named[1]), named[3] or None
    return Path(text), None


def moved(spec: str, move: Callable[[Path], str | Path]) -> str:
    """`FILE` or `FILE:NAME` with another path."""
    path, name = split_spec(spec)
    return f"{move(path)}:{name}" if name else str(move(path))


def read_array(spec: str | Path) -> np.ndarray:
    """Read `FILE` or `FILE:NAME` as a finite, writable, C-ordered float or complex array, in its stored shape."""
    path, name = split_spec(spec)
    try:
        require(path.exists(), f"{path} does not exist")
        require(not path.is_dir(), f"{path} is a folder, not a file")
        require(path.suffix.lower() in READERS, f"{path} has an unsupported suffix: use {', '.join(READERS)}")
        require(path.stat().st_size, f"{path} is empty")
        return _as_floats(READERS[path.suffix.lower()](path, name), f"{path}:{name}" if name else str(path))
    except InputError:
        raise
    except PermissionError as error:
        raise InputError(f"cannot read {path}: permission denied") from error
    except Exception as error:  # on a damaged file the libraries raise anything from EOFError to KeyError
        cause = f"it is cut off, damaged or not a {path.suffix} file ({' '.join(str(error).split())[:120]})"
        if path.suffix.lower() in DELIMITERS and isinstance(error, UnicodeError):
            cause = "it is not UTF-8 text, but in another encoding such as UTF-16 or Windows-1252: save it as UTF-8"
        raise InputError(f"cannot read {path}: {cause}") from error


def _as_floats(stored: Any, what: str) -> np.ndarray:
    kind, itemsize, size = stored.dtype.kind, stored.dtype.itemsize, math.prod(stored.shape)
    if kind == "c":
        dtype = "complex64" if itemsize == 8 else "complex128"
    else:
        dtype = "float32" if kind == "f" and itemsize <= 4 else "float64"
    require(size, f"{what} is empty: its shape is {stored.shape}")
    require_memory(size * np.dtype(dtype).itemsize, what)
    if not isinstance(stored, np.ndarray):
        stored = stored.tocoo().toarray()  # COO checks the indices; toarray() alone would trust a damaged file's
    array = np.require(stored, dtype, ["C_CONTIGUOUS", "WRITEABLE", "ALIGNED"])
    finite = np.isfinite(array)
    if not finite.all():
        index = [int(k) for k in np.unravel_index(finite.argmin(), array.shape)]
        raise InputError(f"{what} holds NaN or Inf, first at index {index} (counting from 0)")
    return array
