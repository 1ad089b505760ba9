"""`recover`: from users' arrays to a result of the same kind."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from unfold.algebra import rows_of
from unfold.errors import require, require_choice
from unfold.inputs import as_batch, as_tensor, require_finite, working_dtype
from unfold.layers.base import Job, Layer
from unfold.machine.arithmetic import may_fuse, plain_arithmetic
from unfold.machine.devices import pick_device
from unfold.machine.memory import chunk_size, require_memory
from unfold.measurement import Measurement
from unfold.methods import METHODS, solver
from unfold.network.network import Network
from unfold.operators.base import Operator
from unfold.recovery import default, last_matrix
from unfold.recovery.intercept import intercept_of, without_constant
from unfold.solving.driver import iterate
from unfold.solving.result import Result, collect
from unfold.solving.shortcut import as_array, fused, noise_array, screened
from unfold.solving.solution import Solution, in_user_units

NAMES = *METHODS, "search"
ANY_LAYER = Layer()


def recover(
    A: Any,
    y: Any,
    method: str | Network | Layer | None = None,
    *,
    iterations: int | None = None,
    noise_var: Any = None,
    joint: bool = False,
    intercept: bool = False,
    device: str | torch.device | None = None,
    **options: Any,
) -> Result:
    """Estimate a sparse x from y = A x + w.

    y is (..., M), or (..., snapshots, M) if `joint`, where the snapshots share one support. A is (M, N), or
    (..., M, N) with a matrix per vector. `noise_var` is a number, or one per vector. With `intercept`, y = A x + c + w
    for an unknown constant c in each vector and snapshot.

    `method` is the name of an untrained solver, which takes the `options`; a trained network; or your own layer. The
    default needs no tuning. `iterations` runs exactly so many; without it each vector stops by its own rule. The work
    is done on `device`, by default y's, and the result is on y's device and in its precision.
    """
    plain = method is None and iterations is None and intercept is False and device is None and not options
    result = last_matrix.again(A, y, noise_var, joint) if plain else None
    return (result or _checked(A, y, method, iterations, noise_var, joint, intercept, device, options)).like(y)


@torch.no_grad()
@plain_arithmetic()
def _checked(
    A: Any,
    y: Any,
    method: str | Network | Layer | None,
    iterations: int | None,
    noise_var: Any,
    joint: bool,
    intercept: bool,
    device: str | torch.device | None,
    options: dict[str, Any],
) -> Result:
    A, y = as_tensor(A, "A").detach(), as_tensor(y, "y").detach()
    require(A.dim() >= 2 and min(A.shape[-2:]) > 0, f"A must be (M, N) or (..., M, N), but it is {tuple(A.shape)}")
    (M, N), lead = A.shape[-2:], y.shape[: -1 - joint]
    batch = as_batch(y, M, joint)
    count = math.prod(A.shape[:-2])
    which = None if count == 1 else _per_vector(torch.arange(count).reshape(A.shape[:-2]), lead, "the matrices in A")
    whole = isinstance(iterations, int) or hasattr(iterations, "__index__")
    require(iterations is None or (whole and iterations > 0), f"iterations must be 1 or more, not {iterations}")
    require(isinstance(intercept, bool | np.bool_), f"intercept must be True or False, not {intercept!r}")
    require(M > 1 or not intercept, "an intercept needs at least two measurements")
    device = y.device if device is None else pick_device(device)

    prior = options.get("prior")
    is_complex = getattr(prior, "is_complex", False) or (isinstance(method, Network) and method.facts.is_complex)
    dtype = working_dtype(y, A, is_complex)
    if noise_var is None and isinstance(method, Network) and method.layer(0).needs_noise_var:
        noise_var = method.facts.noise_var
    solve, shortcut, workspace = _choose(method, iterations, noise_var is not None, dtype, device, M, N, options)
    require_memory(3 * M * N * dtype.itemsize, f"working with a {M}x{N} matrix", device)
    cost = (workspace + (0 if count == 1 else 8 * M * N) + 16 * batch.shape[1] * N) * dtype.itemsize
    size = chunk_size(cost, device, f"one vector of a {M}x{N} problem with this method")
    require_finite(y, "y")
    noise = None
    if noise_var is not None:
        noise = _per_vector(as_tensor(noise_var, "noise_var"), lead, "noise_var")
        require(not noise.is_complex() and ((noise >= 0) & noise.isfinite()).all(), "noise_var must be 0 or more")
        noise = noise.to(device, torch.float64).reshape(-1, 1, 1)

    if which is None:
        shared = last_matrix.operator_for(A.reshape(1, M, N), intercept, device, dtype)
    else:
        require_finite(matrices := A.reshape(-1, M, N), "A")

    def seen_y(rows: Tensor | slice) -> Tensor:
        return without_constant(batch[rows]) if intercept else batch[rows]

    def solve_rows(rows: Tensor | slice) -> Solution:
        operator = shared if which is None else last_matrix.seen(_take(matrices, which, rows), intercept, device, dtype)
        return solve(Measurement(seen_y(rows).to(device, dtype), operator, rows_of(noise, rows)))

    def at_once() -> dict[str, Any] | None:
        if shortcut is None or which is not None or not (y.is_cpu and device.type == "cpu" and may_fuse()):
            return None
        return shortcut(shared, as_array(seen_y(slice(None)) if intercept else batch, dtype), noise_array(noise))

    result = collect(solve_rows, size, y, joint, N, dtype, at_once)
    if intercept:
        constant = intercept_of(A, y, torch.as_tensor(result.x), joint)
        result = result._replace(intercept=constant.numpy() if y.is_cpu else constant)
    return result


class Plan(NamedTuple):
    solve: Callable[[Measurement], Solution]  # a chunk
    shortcut: Callable[[Operator, np.ndarray, np.ndarray], dict[str, Any] | None] | None  # from y and the given noise
    workspace: int  # numbers held per vector


def _choose(
    method: str | Network | Layer | None,
    iterations: int | None,
    noise_known: bool,
    dtype: torch.dtype,
    device: torch.device,
    M: int,
    N: int,
    options: dict[str, Any],
) -> Plan:
    require(isinstance(method, str) or not options, f"{', '.join(options)} can only be given with a named method")
    if method is None:
        shortcut = default.shortcut if iterations is None else None
        return Plan(lambda chunk: default.solve(chunk, iterations), shortcut, ANY_LAYER.workspace(M, N))
    if isinstance(method, str):
        require_choice("method", method, NAMES)
    if method == "search":
        require(not options, f"search has no option {', '.join(options)}: it takes none")
        return Plan(lambda chunk: default.search_alone(chunk, iterations), None, ANY_LAYER.workspace(M, N))
    if isinstance(method, Network):
        instead = "leave out --matrix, or call net.recover(y)"
        require(method.dictionary is None, f"this network has its own dictionary: {instead}")
        require(not method.bound_to_matrix, f"this network's A_t and B_t belong to its own matrix: {instead}")
        require(not method.bound_to_grid or method.facts.N == N, f"this network's M-step needs N = {method.facts.N}")
        iterations = method.checked_depth(iterations)
        layers = method.on(device).stack()
    else:
        layers = [(method if isinstance(method, Layer) else solver(method, dtype.is_complex, **options)).to(device)]
    first = layers[0]
    limit, exact = first.budget(N, None if iterations is None else int(iterations))
    needs_noise_var = first.needs_noise_var and not (exact and first.noise_only_stops)
    require(noise_known or not needs_noise_var, f"{_name(method)} needs noise_var")

    def solve(chunk: Measurement) -> Solution:
        prepared = first.prepare(chunk)
        return in_user_units(iterate(layers, prepared, limit, exact), prepared)

    def by_kernel(A: Operator, y: np.ndarray, noise_var: np.ndarray) -> dict[str, Any] | None:
        kernel = first.fused(layers, A) if isinstance(method, str) else fused(layers, A, limit)  # only weights change
        return screened(kernel, y, Job(limit, exact, y.shape[1], noise_var))

    return Plan(solve, by_kernel, first.workspace(M, N))


def _name(method: object) -> str:
    return method if isinstance(method, str) else type(method).__name__


def _per_vector(values: Tensor, lead: torch.Size, what: str) -> Tensor:
    """One value for all vectors, or one for each, flattened."""
    if values.numel() == 1:
        return values.reshape(1)
    fits = values.dim() <= len(lead) and all(a in (1, b) for a, b in zip(values.shape[::-1], lead[::-1]))
    require(fits, f"{what} must match y's vectors, which are {tuple(lead)}, but they are {tuple(values.shape)}")
    return values.expand(lead).flatten()


def _take(matrices: Tensor, which: Tensor, rows: Tensor | slice) -> Tensor:
    return matrices[rows] if len(which) == len(matrices) else matrices[which[rows].to(matrices.device)]
