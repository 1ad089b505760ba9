"""The one loop that runs a solver: it stops each vector, and drops the finished ones."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from unfold.algebra import rows_of
from unfold.layers.base import Layer
from unfold.measurement import Measurement
from unfold.solving.solution import Solution, Status


def iterate(layers: Sequence[Layer], measurement: Measurement, limit: int, exact: bool) -> Solution:
    """Run `limit` iterations on a prepared measurement or, unless `exact`, fewer for each vector that settles.

    The last layer repeats. The solution is in the layers' units. Unless `exact`, one at the limit is unsettled.
    """
    layer, batch, measurement = layers[0], len(measurement.y), measurement.in_one_precision()
    state = layer.init(measurement)
    rows = torch.arange(batch, device=measurement.y.device)  # of the vectors still in `state`
    waiting = torch.ones_like(rows, dtype=torch.bool)
    parts, places = [], []
    for iteration in range(1, limit + 1):
        layer = layers[min(iteration, len(layers)) - 1]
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
    batch, _, N = state.x.shape
    x_var, noise_var = layer.variances(state, measurement)
    x_var = None if x_var is None else x_var.expand(batch, 1, N)
    noise_var = None if noise_var is None else noise_var.expand(batch, 1, 1)
    status = ~settled.view(-1, 1, 1) * Status.UNSETTLED
    return Solution(state.x, x_var, noise_var, torch.full_like(status, iteration), status, layer.nonzero(state))
