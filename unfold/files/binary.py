"""NumPy's, PyTorch's, MATLAB's and HDF5 files. None is ever allowed to run code."""

import math
import pickle
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile

import numpy as np

from unfold.errors import InputError, require
from unfold.files.text import read_text
from unfold.files.variables import Variable, pick, require_unnamed
from unfold.machine.memory import require_memory

_NUMBERS = "biufc"  # NumPy's kinds


def read_npy(path: Path, name: str | None) -> np.ndarray:
    require_unnamed(path, name)
    with path.open("rb") as file:
        array = _npy_variable(file)
        require(array.load, f"{path} holds {array.kind}, not numbers: save a numeric array")
        require_memory(math.prod(array.shape) * array.itemsize, str(path))
        return np.lib.format.read_array(file, allow_pickle=False)


def read_npz(path: Path, name: str | None) -> Any:
    with ZipFile(path) as archive:
        members = {entry.filename[:-4]: entry for entry in archive.infolist() if entry.filename.endswith(".npy")}
        if {"format", "shape", "data"} <= members.keys():
            from scipy.sparse import load_npz

            require_unnamed(path, name)
            require_memory(sum(entry.file_size for entry in members.values()), str(path))
            return load_npz(path)
        return pick(path, name, {key: _npy_variable(archive.open(entry)) for key, entry in members.items()})


def _npy_variable(file: IO[bytes]) -> Variable:
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    file.seek(0)
    if dtype.kind not in _NUMBERS:
        return Variable("pickled objects" if dtype.hasobject else "text" if dtype.kind in "SU" else dtype.name)
    return Variable(dtype.name, shape, partial(npy.read_array, file, allow_pickle=False), dtype.itemsize)


def read_torch(path: Path, name: str | None) -> np.ndarray:
    """A tensor, or one in nested dictionaries, lists and tuples, named as in `data.A` or `0`."""
    import torch

    def as_array(tensor: torch.Tensor) -> np.ndarray:
        narrow = tensor.is_floating_point() and tensor.itemsize < 4  # NumPy has no bfloat16
        return (tensor.float() if narrow else tensor).to_dense().numpy(force=True)

    def variables(value: Any, key: str) -> Iterator[tuple[str, Variable]]:
        if isinstance(value, torch.Tensor):
            yield key, Variable("tensor", tuple(value.shape), partial(as_array, value), value.itemsize)
        elif isinstance(value, Mapping | list | tuple):
            for part, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from variables(item, f"{key}.{part}" if key else str(part))
        else:
            yield key, Variable(type(value).__name__)

    require_memory(path.stat().st_size, str(path))
    try:
        with torch.sparse.check_sparse_tensor_invariants():
            stored = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(f"{path} is damaged, or holds pickled objects, which are never loaded: save tensors") from None
    if isinstance(stored, torch.Tensor):
        require_unnamed(path, name)
    return pick(path, name, dict(variables(stored, "")))


def read_mat(path: Path, name: str | None) -> Any:
    """Whatever MATLAB and Octave call a .mat file: v4 to v7, v7.3, or text. A struct's field is named `data.A`."""
    from scipy.io.matlab import loadmat, matfile_version

    def load(key: str) -> Any:
        with path.open("rb") as file:
            return loadmat(file, variable_names=[key])[key]

    with path.open("rb") as file:
        start = file.read(128)
        if not (start.startswith(b"MATLAB") or b"\0" in start):
            return read_text(path, name)
        if matfile_version(file)[0] == 2:
            return read_hdf5(path, name)
    variables: dict[str, Variable] = {}
    for key, shape, kind in _contents(path):
        if _is_matlab_number(kind):
            variables[key] = Variable(kind, shape, partial(load, key), 4 if kind == "single" else 8)
        elif kind == "struct" and (name or key).split(".")[0] == key:  # only loading it shows its fields
            variables.update(_fields(key, load(key)))
        else:
            variables[key] = Variable(kind)
    return pick(path, name, variables)


def _contents(path: Path) -> list[tuple[str, tuple[int, ...], str]]:
    """Each variable's name, shape and MATLAB class, without unpacking it."""
    from scipy.io import matlab

    with path.open("rb") as file:
        try:
            found = matlab.whosmat(file)
        except TypeError:  # SciPy cannot list a string, table or other object: list the rest
            found = []
            for _, part in matlab.varmats_from_mat(file):
                with suppress(TypeError):
                    found += matlab.whosmat(part)
    return [entry for entry in found if entry[0][:1].isalpha()]  # the others are MATLAB's own


def _fields(key: str, value: Any) -> Iterator[tuple[str, Variable]]:
    if value.dtype.names and value.size == 1:
        for field in value.dtype.names:
            yield from _fields(f"{key}.{field}", value[field].item())
    elif value.dtype.kind in _NUMBERS:
        yield key, Variable("field", value.shape, lambda: value, is_field=True)
    else:
        yield key, Variable("struct array" if value.dtype.names else "char" if value.dtype.kind == "U" else "cell")


def read_hdf5(path: Path, name: str | None) -> Any:
    """A dataset, named as in `group/A`. MATLAB's v7.3 files and Octave's HDF5 have their axes reversed."""
    import h5py

    def variables(group: h5py.Group, prefix: str = "", is_field: bool = False) -> Iterator[tuple[str, Variable]]:
        for key, item in group.items():
            if item is None or key in ("#refs#", "#subsystem#"):  # a broken link, or MATLAB's own
                continue
            kind = np.bytes_(item.attrs.get("MATLAB_class", b"")).decode()
            if kind == "struct":
                yield from variables(item, f"{prefix}{key}.", is_field=True)
            elif kind:
                yield prefix + key, _matlab_variable(item, kind)._replace(is_field=is_field)
            elif "OCTAVE_NEW_FORMAT" in item.attrs:
                is_dense = item["type"][()].endswith(b"matrix") and isinstance(item["value"], h5py.Dataset)
                yield prefix + key, _matlab_variable(item["value"], "double" if is_dense else "no dense matrix")
            elif isinstance(item, h5py.Group):
                yield from variables(item, f"{prefix}{key}/")
            elif item.dtype.kind in _NUMBERS or item.dtype.names == ("real", "imag"):
                yield prefix + key, Variable("dataset", item.shape, partial(_numbers, item), item.dtype.itemsize)
            else:
                yield prefix + key, Variable("not numbers")

    with h5py.File(path) as file:
        return pick(path, name and name.removeprefix("/"), dict(variables(file)))


def _is_matlab_number(kind: str) -> bool:
    return kind in ("double", "single", "logical", "sparse") or kind.startswith(("int", "uint"))


def _matlab_variable(item: Any, kind: str) -> Variable:
    from scipy.sparse import csc_array

    def sparse() -> csc_array:
        return csc_array((_numbers(item.get("data", [])), item.get("ir", []), item["jc"]), shape=shape)

    if not _is_matlab_number(kind):
        return Variable(kind)
    if "MATLAB_sparse" in item.attrs:
        shape = int(item.attrs["MATLAB_sparse"]), len(item["jc"]) - 1
        return Variable(kind, shape, sparse)
    shape = (0, 0) if item.attrs.get("MATLAB_empty") else item.shape[::-1]
    return Variable(kind, shape, lambda: _numbers(item).T, item.dtype.itemsize)


def _numbers(dataset: Any) -> np.ndarray:
    values = np.asarray(dataset)
    with np.errstate(invalid="ignore"):  # 1j * Inf; refused later
        return values["real"] + 1j * values["imag"] if values.dtype.names else values
