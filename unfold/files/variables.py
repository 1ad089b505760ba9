"""Picking one of the things that a file holds, by name."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from unfold.errors import require
from unfold.machine.memory import require_memory

_LISTED = 12  # names in a message


class Variable(NamedTuple):
    kind: str
    shape: tuple[int, ...] = ()
    load: Callable[[], Any] | None = None  # None if it is no numeric array
    itemsize: int = 8
    is_field: bool = False  # of a MATLAB struct

    def __str__(self) -> str:
        return self.kind if self.load is None else "x".join(map(str, self.shape)) or "a number"


def pick(path: Path, name: str | None, variables: dict[str, Variable]) -> Any:
    """The array of that name. With no name, the file's only one, or its only one outside any struct."""
    numeric = [key for key, variable in variables.items() if variable.load]
    listed = [f"{key} ({variables[key]})" for key in sorted(variables, key=lambda key: not key.startswith(name or ""))]
    contents = ", ".join(listed[:_LISTED] + ["..."] * (len(listed) > _LISTED)) or "nothing"
    if name is None:
        require(numeric, f"{path} has no numeric array: it holds {contents}")
        candidates = [key for key in numeric if not variables[key].is_field] or numeric
        require(len(candidates) == 1, f"{path} holds {contents}: name the one that you mean, as {path}:NAME")
        name = candidates[0]
    require(name in numeric, f"{path} has no numeric array named {name!r}: it holds {contents}")
    _, shape, load, itemsize, _ = variables[name]
    size = math.prod(map(int, shape))
    require(size, f"{path}:{name} is empty")
    require_memory(size * itemsize, f"{path}:{name}")
    assert load is not None
    return load()


def require_unnamed(path: Path, name: str | None) -> None:
    require(name is None, f"{path} holds one array, without a name: leave out ':{name}'")
