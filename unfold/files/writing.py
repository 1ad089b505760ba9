"""Arrays to NumPy, MATLAB and text files."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from unfold.errors import InputError, require
from unfold.files.storage import atomic_write
from unfold.files.text import DELIMITERS, write_text

SUFFIXES = (".npy", ".npz", ".mat", *DELIMITERS)
_MAT_V5_BYTES = 2**31  # MATLAB's limit for one variable


def check_output(path: Path, overwrite: bool) -> None:
    """Refuse, before any work is done, a path that `write_arrays` could not or should not write."""
    _require_supported(path)
    require(path.parent.is_dir(), f"cannot write {path}: the folder {path.parent} does not exist")
    require(os.access(path.parent, os.W_OK), f"cannot write {path}: the folder {path.parent} is read-only")
    require(overwrite or not path.exists(), f"{path} already exists: pass --overwrite to replace it")


def write_arrays(path: Path, arrays: dict[str, np.ndarray]) -> None:
    """Write atomically: every array by name to .npz and .mat, the first alone to .npy and text."""
    _require_supported(path)
    try:
        with atomic_write(path) as file:
            _write(file, path, arrays)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error


def _require_supported(path: Path) -> None:
    require(not path.is_dir(), f"{path} is a folder, not a file")
    require(path.suffix.lower() in SUFFIXES, f"{path} has an unsupported suffix: use {', '.join(SUFFIXES)}")


def _write(file: Any, path: Path, arrays: dict[str, Any]) -> None:
    suffix, first = path.suffix.lower(), next(iter(arrays.values()))
    if suffix == ".npy":
        np.save(file, first)
    elif suffix == ".npz":
        np.savez(file, **arrays)
    elif suffix == ".mat":
        from scipy.io import savemat

        for name, array in arrays.items():
            require(array.nbytes < _MAT_V5_BYTES, f"cannot write {path}: {name} passes MAT v5's 2 GiB limit, use .npz")
        cells = {name: array.astype(object) for name, array in arrays.items() if array.dtype.kind == "U"}
        savemat(file, arrays | cells, oned_as="column")  # strings in a char matrix would be padded with spaces
    else:
        require(first.ndim <= 2, f"cannot write {path}: shape {first.shape} is not a table, use .npy, .npz or .mat")
        write_text(file, first, DELIMITERS[suffix])
