"""Whatever MATLAB and Octave call a .mat file: v4 to v7, v7.3, or text."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from unfold.files.binary import NUMBERS, is_matlab_number, read_hdf5
from unfold.files.text import read_text
from unfold.files.variables import Variable, pick


def read_mat(path: Path, name: str | None) -> Any:
    """A variable, or a struct's field named as in `data.A`."""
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
        if is_matlab_number(kind):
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
    elif value.dtype.kind in NUMBERS:
        yield key, Variable("field", value.shape, lambda: value, is_field=True)
    else:
        yield key, Variable("struct array" if value.dtype.names else "char" if value.dtype.kind == "U" else "cell")
