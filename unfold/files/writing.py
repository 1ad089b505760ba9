"""Writing without losing anything: atomic files, folders that are never reused, and arrays in three kinds of file."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from unfold.errors import InputError, require
from unfold.files.text import DELIMITERS, write_text

SUFFIXES = (".npy", ".npz", ".mat", *DELIMITERS)
_MAT_V5_BYTES = 2**31  # MATLAB's limit for one variable


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Write beside `path` and rename, so that a kill or a full disk leaves the old file whole."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def require_unused(out: str | Path | None) -> None:
    if out is not None:
        path = Path(out).expanduser()
        free = not path.exists() or (path.is_dir() and not any(path.iterdir()))
        require(free, f"{path} already exists and is never overwritten: choose another out=")


def new_folder(out: str | Path | None, parent: str, name: str) -> Path:
    """Create `out`, which must be new or empty, or else a dated folder under `parent`."""
    require_unused(out)
    if out is None:
        Path(parent).mkdir(exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=f"{datetime.now():%Y%m%d-%H%M%S}-{name}-", dir=parent))
        folder.chmod(Path(parent).stat().st_mode)
        return Path(parent, folder.name)
    folder = Path(out).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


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


def _write(file: BinaryIO, path: Path, arrays: dict[str, Any]) -> None:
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
