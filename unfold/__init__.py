"""Deep-unfolded message passing for sparse recovery: x from y = A x + w."""

import importlib
from typing import TYPE_CHECKING, Any

from unfold.errors import InputError
from unfold.layers.base import Layer
from unfold.measurement import Measurement
from unfold.network.checkpoint import load
from unfold.network.network import Network
from unfold.priors import Prior, bernoulli_gaussian, discrete, gaussian_mixture, ternary
from unfold.problems.problem import Problem
from unfold.recovery.door import recover
from unfold.solving.result import Result

if TYPE_CHECKING:
    from unfold.evaluation.run import evaluate
    from unfold.training.run import train

__all__ = [
    "InputError",
    "Layer",
    "Measurement",
    "Network",
    "Prior",
    "Problem",
    "Result",
    "bernoulli_gaussian",
    "discrete",
    "evaluate",
    "gaussian_mixture",
    "load",
    "recover",
    "ternary",
    "train",
]
_IMPORTED_ON_USE = {"train": "unfold.training.run", "evaluate": "unfold.evaluation.run"}  # they are slow to import


def __getattr__(name: str) -> Any:
    if name not in _IMPORTED_ON_USE:
        raise AttributeError(f"module 'unfold' has no attribute {name!r}")
    return getattr(importlib.import_module(_IMPORTED_ON_USE[name]), name)
