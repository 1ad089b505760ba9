"""What users get back: the solutions of all chunks, in the shape and the kind of their y."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from unfold.machine.memory import require_memory
from unfold.solving.solution import Solution, Status

STATUS_NAMES = np.array([status.name.lower() for status in Status])
LIKE_X = "x", "x_var", "nonzero"
FIELDS = *LIKE_X, "noise_var", "error", "iterations", "status"


class Result(NamedTuple):
    """NumPy arrays if y was one, and tensors if y was a tensor. `...` are y's leading axes."""

    x: Any  # (..., N)
    x_var: Any  # like the coefficients: their posterior variance, or None if the method has none
    noise_var: Any  # (...): as estimated or given, or None
    iterations: Any  # (...)
    ok: Any  # (...): False where the answer may be grossly wrong
    status: Any  # (...), always NumPy: "ok", or why not: "uncertain", "unsettled", "misfit" or "diverged"
    error: Any  # (...): the expected ||x - truth||^2 / ||x||^2, or None
    nonzero: Any  # like the coefficients: the probability that each is not zero, or None
    coefficients: Any  # x itself, unless that is a dictionary times these
    intercept: Any = None  # one for each vector and snapshot, if it was asked for

    def like(self, y: object) -> "Result":
        """With arrays of the same kind as the user's y. The status stays NumPy's."""
        if not isinstance(y, Tensor):
            return self
        parts = [
            torch.from_numpy(part) if isinstance(part, np.ndarray) else part for part in self._replace(status=None)
        ]
        return Result(*parts)._replace(status=self.status)


def collect(
    solve: Callable[[Tensor | slice], Solution],
    size: int,
    y: Tensor,
    joint: bool,
    N: int,
    dtype: torch.dtype,
    shortcut: Callable[[], dict[str, Any] | None],
) -> Result:
    """Gather the answers to y's vectors, `size` at a time from `solve`, but for those that the `shortcut` finishes.

    The arrays are NumPy's if y is on the CPU, and otherwise tensors on its device.
    """
    lead, snapshots = y.shape[: -1 - joint], y.shape[-2] if joint else 1
    count = math.prod(lead)
    require_memory(3 * count * snapshots * N * dtype.itemsize, f"the result for {count} vectors", y.device)
    if (fields := shortcut() if count else None) is None:
        fields = _empty_fields(count, snapshots, N, dtype, y.device)
        _fill(fields, solve, [slice(first, first + size) for first in range(0, count, size)])
        fields = {name: field if field is None or y.is_cuda else field.numpy() for name, field in fields.items()}
    elif not fields["final"].all():
        shared = {name: torch.from_numpy(fields[name]) for name in FIELDS if fields[name] is not None}
        _fill(shared, solve, torch.from_numpy(~fields["final"]).nonzero().flatten().split(size))
    return shaped(fields, y.shape[:-1], lead)


def shaped(fields: dict[str, Any], rows: tuple[int, ...], lead: tuple[int, ...]) -> Result:
    """From `FIELDS` with one leading axis. x takes the leading axes `rows`, and what each vector has once `lead`."""
    shapes = [(*rows, fields["x"].shape[-1])] * 3 + [lead] * 4
    x, x_var, nonzero, noise_var, error, iterations, status = [
        None if fields[name] is None else fields[name].reshape(shape) for name, shape in zip(FIELDS, shapes)
    ]
    names = STATUS_NAMES[status.cpu().numpy() if isinstance(status, Tensor) else status, ...]
    return Result(x, x_var, noise_var, iterations, (fields["status"] == 0).reshape(lead), names, error, nonzero, x)


def _empty_fields(count: int, snapshots: int, N: int, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    return {
        name: torch.empty((count, snapshots, N) if name in LIKE_X else count, dtype=kind, device=device)
        for name, kind in zip(FIELDS, [dtype] + [dtype.to_real()] * 4 + [torch.long] * 2)
    }


def _fill(fields: dict[str, Any], solve: Callable[[Any], Solution], chunks: Iterable[Tensor | slice]) -> None:
    for rows in chunks:
        solution = solve(rows)
        for name, field in fields.items():
            if (part := getattr(solution, name)) is None:
                fields[name] = None
            else:
                field[rows] = (part if name in LIKE_X else part.flatten()).to(field.device, field.dtype)
