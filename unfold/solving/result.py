"""What users get back: the solutions of all chunks, in the shape and the kind of their y."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from unfold.machine.memory import require_memory
from unfold.solving.solution import Solution, Status

STATUS_NAMES = np.array([status.name.lower() for status in Status])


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

    def numpy(self) -> "Result":
        return Result(*(part.numpy() if isinstance(part, Tensor) else part for part in self))


def collect(
    solve: Callable[[slice], Solution], size: int, y: Tensor, joint: bool, N: int, dtype: torch.dtype
) -> Result:
    """Call `solve` on chunks of y's vectors, `size` at a time, and gather its answers on y's device."""
    lead, snapshots, real = y.shape[: -1 - joint], y.shape[-2] if joint else 1, dtype.to_real()
    count = math.prod(lead)
    require_memory(3 * count * snapshots * N * dtype.itemsize, f"the result for {count} vectors", y.device)

    def empty(kind: torch.dtype, *shape: int) -> Tensor:
        return torch.empty(count, *shape or (1, 1), dtype=kind, device=y.device)

    fields: dict[str, Any] = {"x": empty(dtype, snapshots, N)}
    fields |= {name: empty(real, snapshots, N) for name in ("x_var", "nonzero")}
    fields |= {name: empty(real) for name in ("noise_var", "error")}
    fields |= {name: empty(torch.long) for name in ("iterations", "status")}
    for first in range(0, count, size):
        rows = slice(first, first + size)
        solution = solve(rows)
        for name in fields:
            if (part := getattr(solution, name)) is None:
                fields[name] = None
            else:
                fields[name][rows] = part

    for name, field in fields.items():
        shape = (*y.shape[:-1], N) if name in ("x", "x_var", "nonzero") else lead
        fields[name] = None if field is None else field.reshape(shape)
    status = fields.pop("status")
    names = np.asarray(STATUS_NAMES[status.cpu().numpy()], STATUS_NAMES.dtype)
    return Result(**fields, ok=status == Status.OK, status=names, coefficients=fields["x"])
