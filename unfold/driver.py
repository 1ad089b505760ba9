"""The one loop that runs a solver: it stops each vector, drops finished ones and notices divergence."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unfold.algebra import abs2, norm2, rows_of
from unfold.layers.base import Layer
from unfold.measurement import Measurement


class Solution(NamedTuple):
    """One row per vector."""

    x: Tensor
    x_var: Tensor | None  # (batch, 1, N)
    noise_var: Tensor | None  # (batch, 1, 1), as are the rest
    iterations: Tensor
    ok: Tensor

    @staticmethod
    def combine(function: Callable[..., Tensor], *solutions: "Solution") -> "Solution":
        """`function` of the solutions' fields, one field at a time."""
        fields: list[Any] = [None if parts[0] is None else function(*parts) for parts in zip(*solutions)]
        return Solution(*fields)

    def where(self, keep: Tensor, other: "Solution") -> "Solution":
        return Solution.combine(lambda own, others: own.where(keep, others), self, other)


def iterate(layer_at: Callable[[int], Layer], measurement: Measurement, limit: int, exact: bool) -> Solution:
    """Run `limit` iterations on a prepared measurement or, unless `exact`, fewer for each vector that settles.

    The solution is in the layers' units, and `ok` where the vector settled or, if `exact`, everywhere.
    """
    layer, batch = layer_at(0), len(measurement.y)
    state = layer.init(measurement)
    rows = torch.arange(batch, device=measurement.y.device)  # of the vectors still in `state`
    waiting = torch.ones_like(rows, dtype=torch.bool)
    parts, places = [], []
    for iteration in range(1, limit + 1):
        layer = layer_at(iteration - 1)
        before, state = state, layer(state, measurement)
        if exact and iteration < limit:
            continue
        settled = waiting if exact else layer.settled(before, state, measurement).flatten()
        finished = waiting if iteration == limit else waiting & settled
        if not finished.any():
            continue
        chosen = finished.nonzero().flatten()
        every = len(chosen) == len(rows)
        done = (
            (state, measurement, settled)
            if every
            else (rows_of(state, chosen), measurement.rows(chosen), settled[chosen])
        )
        parts.append(_solution(layer, iteration, *done))
        places.append(rows[chosen])
        waiting = waiting & ~finished
        left = int(waiting.sum())
        if not left:
            break
        if _rounded_up(left) <= 0.8 * len(rows):
            kept = waiting.argsort(descending=True, stable=True)[: _rounded_up(left)]
            state, measurement, rows, waiting = rows_of(state, kept), measurement.rows(kept), rows[kept], waiting[kept]

    if len(parts) == 1:
        return parts[0]
    order = torch.cat(places).argsort()
    return Solution.combine(lambda *fields: torch.cat(fields)[order], *parts)


def _rounded_up(count: int) -> int:
    """To three binary digits, as libraries plan a matrix product anew for each shape."""
    step = 1 << max(count.bit_length() - 3, 0)
    return -(-count // step) * step


def _solution(layer: Layer, iteration: int, state: Any, measurement: Measurement, settled: Tensor) -> Solution:
    (batch, _, N), ok = state.x.shape, settled.view(-1, 1, 1)
    x_var, noise_var = layer.variances(state, measurement)
    x_var = None if x_var is None else x_var.expand(batch, 1, N)
    noise_var = None if noise_var is None else noise_var.expand(batch, 1, 1)
    return Solution(state.x, x_var, noise_var, torch.full_like(ok, iteration, dtype=torch.long), ok)


def explains(x: Tensor, measurement: Measurement) -> Tensor:
    """False where x has diverged: it explains y far worse than zero does."""
    return norm2(measurement.residual(x)) <= 2 * norm2(measurement.y) + 1e-10


def in_user_units(solution: Solution, measurement: Measurement) -> Solution:
    """A vector that has diverged is not `ok`. If not finite, it becomes 0."""
    x, x_var, noise_var, iterations, ok = solution
    ok = ok & explains(x, measurement)
    x = measurement.coefficients(x)
    finite = x.sum((1, 2), keepdim=True).isfinite()
    if not finite.all():
        x, ok = torch.where(finite, x, 0), ok & finite
    if x_var is not None:
        x_var = measurement.coefficients(measurement.coefficients(x_var))
    if measurement.unit is not None:
        noise_var = None if noise_var is None else noise_var * abs2(measurement.unit)
        ok = ok | (measurement.unit == 0)
    return Solution(x, x_var, noise_var, iterations, ok)
