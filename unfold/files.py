"""Users' arrays, read from and written to NumPy, MATLAB and text files.

SciPy, pymatreader and h5py are imported where they are used, to keep the commands quick to start.
"""

import math
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile

import numpy as np

from unfold.errors import InputError, require
from unfold.limits import require_memory
from unfold.storage import atomic_write
from unfold.text_tables import DELIMITERS, read_table, write_table

SUFFIXES = (".npy", ".npz", ".mat", *DELIMITERS)
_MATLAB_NUMBERS = re.compile(r"double|single|logical|sparse|u?int\d+")
_MAT_V5_BYTES = 2**31  # MATLAB's limit for one variable


def split_spec(spec: str | Path) -> tuple[Path, str | None]:
    """Split `FILE` or `FILE:NAME`. A colon starts a name only after a known suffix, and if no file is so called."""
    text = os.path.expanduser(spec)  # noqa: PTH111 (Path.expanduser raises on a file named "~draft.csv")
    named = re.fullmatch(r"(.+(\.\w+)):(.*)", text)
    if named and named[2].lower() in SUFFIXES and not Path(text).exists():
        return Path(named[1]), named[3] or None
    return Path(text), None


def read_array(spec: str | Path) -> np.ndarray:
    """Read `FILE` or `FILE:NAME` as a finite, writable, C-ordered float or complex array, in its stored shape."""
    path, name = split_spec(spec)
    try:
        require(path.exists(), f"{path} does not exist")
        _require_supported(path)
        require(path.stat().st_size, f"{path} is empty")
        return _as_floats(_read(path, name), f"{path}:{name}" if name else str(path))
    except InputError:
        raise
    except Exception as error:  # on a damaged file the libraries raise anything from EOFError to KeyError
        raise InputError(f"cannot read {path}: {_cause(path, error)}") from error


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


def _cause(path: Path, error: Exception) -> str:
    if isinstance(error, PermissionError):
        return "permission denied"
    if path.suffix.lower() in DELIMITERS and isinstance(error, UnicodeError):
        return "it is not UTF-8 text"
    detail = " ".join(str(error).split())[:120]
    return f"it is cut off, damaged or not a {path.suffix} file ({detail})"


def _read(path: Path, name: str | None) -> Any:
    """The array as stored, dense or sparse."""
    suffix = path.suffix.lower()
    if suffix == ".npz":
        return _read_npz(path, name)
    if suffix == ".mat":
        return _read_mat(path, name)
    _require_unnamed(path, name)
    if suffix == ".npy":
        with path.open("rb") as file:
            return _read_npy(file, str(path))
    return read_table(path)


def _require_unnamed(path: Path, name: str | None) -> None:
    require(name is None, f"{path} holds one array, without a name: leave out ':{name}'")


def _choose(path: Path, name: str | None, kinds: dict[str, str], numeric: list[str]) -> str:
    """The variable to read. `kinds` gives the type of each variable in the file, numeric or not."""
    contents = ", ".join(key if key in numeric else f"{key} ({kind})" for key, kind in kinds.items()) or "nothing"
    if name is None:
        require(numeric, f"{path} has no numeric array: it holds {contents}")
        require(len(numeric) == 1, f"{path} holds {contents}: pick one, as in {path}:{numeric[0]}")
        return numeric[0]
    require(name in numeric, f"{path} has no numeric array named {name!r}: it holds {contents}")
    return name


def _npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    file.seek(0)
    return shape, dtype


def _read_npy(file: IO[bytes], what: str) -> np.ndarray:
    shape, dtype = _npy_header(file)
    require(not dtype.hasobject, f"{what} holds pickled objects, which are never loaded: save a numeric array")
    require(dtype.kind in "biufc", f"{what} holds {dtype} values, not numbers")
    require_memory(math.prod(shape) * dtype.itemsize, what)
    return np.lib.format.read_array(file, allow_pickle=False)


def _read_npz(path: Path, name: str | None) -> Any:
    with ZipFile(path) as archive:
        members = {entry.filename[:-4]: entry for entry in archive.infolist() if entry.filename.endswith(".npy")}
        if {"format", "shape", "data"} <= members.keys():
            from scipy.sparse import load_npz

            _require_unnamed(path, name)
            require_memory(sum(entry.file_size for entry in members.values()), str(path))
            return load_npz(path)
        dtypes = {key: _npy_header(archive.open(entry))[1] for key, entry in members.items()}
        kinds = {key: "pickled objects" if dtype.hasobject else dtype.name for key, dtype in dtypes.items()}
        name = _choose(path, name, kinds, [key for key, dtype in dtypes.items() if dtype.kind in "biufc"])
        return _read_npy(archive.open(members[name]), f"{path}:{name}")


def _mat_variables(path: Path) -> dict[str, tuple[tuple[int, ...], str]]:
    """Each variable's shape and MATLAB class, without unpacking it."""
    import pymatreader
    from scipy.io import matlab

    try:
        found = pymatreader.whosmat(path)
    except TypeError:  # SciPy cannot list a string, table or other object: list the rest
        found = []
        with path.open("rb") as file:
            for _, part in matlab.varmats_from_mat(file):
                with suppress(TypeError):
                    found += matlab.whosmat(part)
    return {key: (shape, kind) for key, shape, kind in found if key[:1].isalpha()}  # the others are MATLAB's own


def _read_mat(path: Path, name: str | None) -> Any:
    from scipy.io.matlab import loadmat, matfile_version

    variables = _mat_variables(path)
    kinds = {key: kind for key, (_, kind) in variables.items()}
    name = _choose(path, name, kinds, [key for key, kind in kinds.items() if _MATLAB_NUMBERS.fullmatch(kind)])
    size = math.prod(int(length) for length in variables[name][0])
    require(size, f"{path}:{name} is empty")
    require_memory(size * (4 if kinds[name] == "single" else 8), f"{path}:{name}")
    with path.open("rb") as file:
        if matfile_version(file)[0] < 2:
            return loadmat(file, variable_names=[name])[name]
    return _read_mat_v73(path, name)


def _read_mat_v73(path: Path, name: str) -> Any:
    """Read through h5py: `pymatreader.read_mat` fails on complex sparse arrays and garbles complex integers."""
    import h5py
    from scipy.sparse import csc_array

    def numbers(dataset: Any) -> np.ndarray:
        values = np.asarray(dataset)
        with np.errstate(invalid="ignore"):  # 1j * Inf; refused later
            return values["real"] + 1j * values["imag"] if values.dtype.names else values

    with h5py.File(path) as file:
        variable = file[name]
        if "MATLAB_sparse" not in variable.attrs:
            return numbers(variable).T
        shape = int(variable.attrs["MATLAB_sparse"]), len(variable["jc"]) - 1
        return csc_array((numbers(variable.get("data", [])), variable.get("ir", []), variable["jc"]), shape=shape)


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
        savemat(file, arrays, oned_as="column")
    else:
        require(first.ndim <= 2, f"cannot write {path}: shape {first.shape} is not a table, use .npy, .npz or .mat")
        write_table(file, first, DELIMITERS[suffix])
