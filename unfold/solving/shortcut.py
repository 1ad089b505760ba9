"""The short way through a CPU kernel: from the user's y straight to the fields of the result."""

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unfold.layers.base import Fused, Job, Layer
from unfold.machine.arithmetic import may_fuse, plain_arithmetic
from unfold.operators.base import Operator


def fused(layers: Sequence[Layer], A: Operator, depth: int) -> Fused | None:
    """The kernel of these layers on A, if they have one, and neither autograd nor a hook has to see them run.

    Only the first `depth` are watched for changes, as that takes a good part of one vector's time.
    """

    def usable(A: Operator) -> Fused | None:
        parts = [part for layer in used for part in layer.modules()]
        if any(part._forward_hooks or part._forward_pre_hooks for part in parts):
            return None
        if tracking and any(weight.requires_grad for layer in used for weight in layer.parameters()):
            return None
        with torch.no_grad(), plain_arithmetic():
            return A.kept("fused", layers, lambda A: layers[0].fused(layers, A))

    if type(layers[0]).fused is Layer.fused or not (A.shared and A.device.type == "cpu" and may_fuse()):
        return None
    tracking, used = torch.is_grad_enabled(), layers[:depth]
    return A.kept(("usable", tracking, len(used)), used, usable)


def as_array(y: Tensor, dtype: torch.dtype) -> np.ndarray:
    return (y if y.dtype == dtype else y.to(dtype)).numpy(force=True)


def noise_array(noise_var: Tensor | None) -> np.ndarray:
    return np.empty(0) if noise_var is None else as_array(noise_var, torch.float64).flatten()


def screened(kernel: Fused | None, y: np.ndarray, job: Job, easy_count: float = -1.0) -> dict[str, Any] | None:
    """The answers to y (batch, snapshots, M) as `collect` takes them, with `final` for those that need no more work.

    With an `easy_count`, that includes the verdict and the later stages of default `recover`.
    """
    if kernel is None or (answers := kernel(y, job)) is None:
        return None
    return _screen().fields(answers, kernel.column_scale, job.noise_var, (*kernel.sizes, easy_count))


@cache
def _screen() -> Any:
    """Only those who have a kernel wait for Numba's import."""
    return import_module("unfold.kernels.screen")
