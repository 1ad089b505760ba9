"""The user's matrix, examples and dictionary, from files or arrays, checked against the settings."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from unfold.errors import InputError, require, require_choice
from unfold.files import read_array
from unfold.inputs import as_tensor, require_finite
from unfold.operators.dictionaries import DICTIONARIES
from unfold.operators.structured import Kronecker
from unfold.settings.config import ProblemConfig, problem_config

OWN = "own"  # a stored config's `matrix`, if that was given in Python


def require_none_ignored(config: ProblemConfig, M: int, length: int) -> None:
    """Refuse settings that differ from the preset's, but that the user's matrix or signals leave without effect."""
    preset = problem_config(config.name)
    require(config.m in (preset.m, M), f"problem.m is {config.m}, but the matrix has {M} rows")
    require(config.n in (preset.n, length), f"problem.n is {config.n}, but a signal has {length} entries")
    if config.matrix_file is not None or config.matrix == OWN:
        for key in ("matrix", "kappa", "power_profile", "redraw"):
            unchanged = getattr(config, key) in (getattr(preset, key), OWN)
            require(unchanged, f"problem.{key} cannot be set for your own matrix")


def matrix_from(source: Any, name: str) -> Tensor | None:
    if source is None:
        return None
    matrix = as_tensor(read_array(source) if isinstance(source, str | Path) else source, name)
    require(matrix.dim() == 2 and matrix.numel(), f"{name} must have two axes, but it is {tuple(matrix.shape)}")
    require_finite(matrix, name)
    return matrix.detach().to("cpu", copy=True)


def examples_from(source: Any, config: ProblemConfig, size: int | None) -> tuple[Tensor | None, tuple[int, ...]]:
    """The user's examples as (count, snapshots, entries), if there are any, and the shape of one signal."""
    shape = tuple(config.shape or [size or config.n])
    if source is None or isinstance(source, Callable | Iterator):  # type: ignore[arg-type]
        return None, shape
    examples = as_tensor(source, "the signals").detach().cpu()
    require_finite(examples, "the signals")
    examples = _examples_first(examples, config, size and size * config.snapshots)
    if config.snapshots > 1:
        fits = examples.dim() > 2 and examples.shape[1] == config.snapshots
        require(fits, f"each example must be ({config.snapshots} snapshots, ...), not {tuple(examples.shape[1:])}")
    own = tuple(side for side in examples.shape[1 + (config.snapshots > 1) :] if side > 1) or (1,)
    if config.shape:
        fits = own == shape or own == (math.prod(shape),)
        require(fits, f"the examples are {own}, but problem.shape is {list(shape)}")
    return examples.reshape(len(examples), config.snapshots, -1), shape if config.shape else own


def dictionary_from(
    config: ProblemConfig, shape: tuple[int, ...], own: Tensor | None, dtype: torch.dtype
) -> Kronecker | None:
    if own is not None:
        fits = len(own) == math.prod(shape)
        require(fits, f"the dictionary's atoms are its columns and have {len(own)} entries, but a signal is {shape}")
        return Kronecker((own.to(dtype),))
    if config.dictionary is None:
        require(config.oversampling == 1, "problem.oversampling needs a problem.dictionary")
        return None
    require_choice("problem.dictionary", config.dictionary, DICTIONARIES)
    return Kronecker(tuple(DICTIONARIES[config.dictionary](side, config.oversampling).to(dtype) for side in shape))


def _examples_first(array: Tensor, config: ProblemConfig, size: int | None) -> Tensor:
    """The array with its examples along the first axis. `size`, the entries of one example, tells which that is."""
    shape, axis = tuple(array.shape), config.signal_axis
    require(array.dim() > 1, f"the signals are one vector {shape}, but several examples are needed")
    if axis is None:
        size = size or config.snapshots * (math.prod(config.shape) if config.shape else config.n)
        axes = [axis for axis, length in enumerate(shape) if array.numel() == size * length]
        if len(axes) != 1:
            reason = f"{'several axes fit' if axes else 'no axis fits'} examples of {size} entries"
            raise InputError(f"the signals are {shape} and {reason}: name the axis of examples in problem.signal_axis")
        axis = axes[0]
    require(
        -array.dim() <= axis < array.dim(), f"problem.signal_axis={axis} is not an axis of signals that are {shape}"
    )
    return array.movedim(axis, 0)
