"""The user's matrix, examples and dictionary, from files or arrays, checked against the settings."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from unfold.errors import InputError, require
from unfold.files import read_array
from unfold.inputs import as_tensor, require_finite
from unfold.priors import Prior
from unfold.settings.config import OWN_MATRIX, OWN_PRIOR, OWN_SIGNALS, ProblemConfig, problem_config


class Own(NamedTuple):
    """What takes the place of a problem's generated parts, or None."""

    A: Tensor | None
    D: Tensor | None
    prior: Prior | None
    signals: Any  # examples as (count, snapshots, entries), a function or an iterator
    shape: tuple[int, ...]  # of one signal, whoever makes it

    def is_complex_under(self, config: ProblemConfig) -> bool:
        given = any(isinstance(part, Tensor) and part.is_complex() for part in self)
        generated = config.dictionary in ("dft", "steering") or (self.A is None and config.matrix != "gaussian")
        generated |= self.signals is None and config.signal == "multipath"
        return config.complex or given or generated or bool(self.prior and self.prior.is_complex)


def noted(config: ProblemConfig, A: Any, prior: Prior | None, signals: Any) -> ProblemConfig:
    """The settings, saying what was given in Python."""
    require(A is None or config.matrix_file is None, "give A or matrix_file, not both")
    if prior is not None:
        config = replace(config, activity=prior.activity, signal=OWN_PRIOR)
    if signals is not None:
        config = replace(config, signal=OWN_SIGNALS)
    return config if A is None else replace(config, matrix=OWN_MATRIX)


def own_parts(config: ProblemConfig, A: Any, D: Any, prior: Prior | None, signals: Any) -> Own:
    """What was given in Python, and otherwise what the settings' files hold."""
    if A is None and (A := config.matrix_file) is None:
        require(config.matrix != OWN_MATRIX, "this matrix was given in Python, so its size and kind cannot be changed")
    A, D = _matrix(A, "the matrix"), _matrix(config.dictionary_file if D is None else D, "the dictionary")
    size = A.shape[1] if A is not None else None if D is None else len(D)
    shape = tuple(config.shape or [size or config.n])
    signals = read_array(config.signal_file) if signals is None and config.signal_file else signals
    if not isinstance(signals, Callable | Iterator | None):  # type: ignore[arg-type]
        signals, shape = _examples(signals, config, size)
    length = math.prod(shape)
    require(size in (None, length), f"the matrix takes signals of {size} entries, but they are {shape}")
    if D is not None and len(D) != length:
        raise InputError(f"the dictionary's atoms are its columns and have {len(D)} entries, but a signal is {shape}")
    _require_none_ignored(config, config.m if A is None else len(A), length)
    return Own(A, D, prior, signals, shape)


def _require_none_ignored(config: ProblemConfig, M: int, length: int) -> None:
    """Refuse settings that differ from the preset's, but that the user's matrix or signals leave without effect."""
    preset = problem_config(config.name)
    require(config.m in (preset.m, M), f"problem.m is {config.m}, but the matrix has {M} rows")
    require(config.n in (preset.n, length), f"problem.n is {config.n}, but a signal has {length} entries")
    if config.matrix_file is not None or config.matrix == OWN_MATRIX:
        for key in ("matrix", "kappa", "power_profile", "redraw"):
            unchanged = getattr(config, key) in (getattr(preset, key), OWN_MATRIX)
            require(unchanged, f"problem.{key} cannot be set for your own matrix")


def _matrix(source: Any, name: str) -> Tensor | None:
    if source is None:
        return None
    matrix = as_tensor(read_array(source) if isinstance(source, str | Path) else source, name)
    require(matrix.dim() == 2 and matrix.numel(), f"{name} must have two axes, but it is {tuple(matrix.shape)}")
    require_finite(matrix, name)
    return matrix.detach().to("cpu", copy=True)


def _examples(source: Any, config: ProblemConfig, size: int | None) -> tuple[Tensor, tuple[int, ...]]:
    """The user's examples as (count, snapshots, entries), and the shape of one."""
    examples = as_tensor(source, "the signals").detach().cpu()
    require_finite(examples, "the signals")
    examples = _examples_first(examples, config, size and size * config.snapshots)
    if config.snapshots > 1:
        fits = examples.dim() > 2 and examples.shape[1] == config.snapshots
        require(fits, f"each example must be ({config.snapshots} snapshots, ...), not {tuple(examples.shape[1:])}")
    own = tuple(side for side in examples.shape[1 + (config.snapshots > 1) :] if side > 1) or (1,)
    shape = tuple(config.shape or own)
    require(own in (shape, (math.prod(shape),)), f"the examples are {own}, but problem.shape is {list(shape)}")
    return examples.reshape(len(examples), config.snapshots, -1), shape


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
    is_axis = -array.dim() <= axis < array.dim()
    require(is_axis, f"problem.signal_axis={axis} is not an axis of signals that are {shape}")
    return array.movedim(axis, 0)
