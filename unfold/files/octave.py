"""Octave's default format: text, in which each variable is some `# key: value` lines above its numbers."""

import math
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from unfold.files.variables import Variable, pick

OCTAVE = re.compile(r"([#%].*\n|\n)*?[#%] name: .*\n[#%] type: ")
_NUMERIC = re.compile(r"(global )?(float |u?int\d+ |sparse )?(complex )?(bool|(bool |diagonal )?matrix|scalar)")


def read_octave(path: Path, name: str | None, text: str) -> Any:
    blocks = iter(re.split(r"^[#%] name: ", text, flags=re.M)[1:])
    return pick(path, name, dict(pair for block in blocks for pair in _variables(block, blocks)))


def _variables(block: str, following: Iterator[str], prefix: str = "") -> list[tuple[str, Variable]]:
    """The variable of this block, or its fields. Fields and the elements of cells are the blocks that follow it."""
    name, _, text = block.partition("\n")
    keys, body = dict(re.findall(r"^[#%] (\w+): (.*)", text, re.M)), re.sub(r"^[#%].*", "", text, flags=re.M)
    name, kind = prefix + name, keys["type"]
    if "ndims" in keys:
        sizes, _, body = body.lstrip().partition("\n")
        shape = tuple(map(int, sizes.split()))
    else:
        shape = int(keys.get("rows", 1)), int(keys.get("columns", 1))
    if _NUMERIC.fullmatch(kind):
        return [(name, Variable(kind, shape, partial(_array, kind, keys, shape, body), is_field=bool(prefix)))]
    count = math.prod(shape) if kind.endswith("cell") else 0 if kind.endswith("string") else int(keys.get("length", 0))
    parts = [pair for _ in range(count) for pair in _variables(next(following), following, f"{name}.")]
    return parts if kind.endswith("scalar struct") else [(name, Variable(kind))]


def _array(kind: str, keys: dict[str, str], shape: tuple[int, ...], body: str) -> Any:
    from scipy.sparse import coo_array

    dtype, pairs = np.float32 if "float" in kind else np.float64, "complex" in kind
    values = np.array(re.sub(r"[(,)]", " ", body).replace("NA", "nan").split(), dtype)
    if "sparse" in kind:  # a line for each non-zero: its row, its column and its value
        lines = values.reshape(int(keys["nnz"]), 3 + pairs)
        places, values = lines[:, :2].T.astype(int) - 1, lines[:, 2:].flatten()
    values = values.view(np.result_type(dtype, np.complex64)) if pairs else values
    if "sparse" in kind:
        return coo_array((values, tuple(places)), shape)
    if "diagonal" in kind:
        return coo_array((values, (np.arange(min(shape)),) * 2), shape)
    return values.reshape(shape, order="F" if "ndims" in keys else "C")
