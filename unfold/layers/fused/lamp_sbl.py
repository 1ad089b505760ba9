"""`AmpSbl` layers with a learned M-step, as their kernels take them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from unfold.formulas.power_law import PowerLawGains
from unfold.kernels import lamp_sbl, lamp_sbl_sparse, tiles
from unfold.layers.base import Job
from unfold.operators.base import Operator


class FusedLampSbl:
    """With `by_gram`, x alone is found by the rows of B A."""

    def __init__(self, layers: Sequence[Any], operator: Operator, by_gram: bool) -> None:
        A, parts = operator.normalised(True), 1 + operator.dtype.is_complex
        assert A.unit is not None
        A_ts: dict[tuple, tuple[int, np.ndarray]] = {(): (0, tiles.real_form(A.dense()[0]))}
        B_ts: dict[tuple, tuple[int, np.ndarray]] = {}
        which = [
            (
                _place(A_ts, [layer.A], partial(layer.A, A)),
                _place(B_ts, [layer.B, layer.B_start], lambda layer=layer: layer.B(layer.B_start(A))),
            )
            for layer in layers
        ]
        A_stack, B_stack = (tiles.stacked([W for _, W in each.values()]) for each in (A_ts, B_ts))
        gram = np.zeros((0, 0, 0, 0), A_stack.dtype)
        if by_gram:
            whole = torch.from_numpy(A_stack[0]) @ torch.from_numpy(B_stack[0])
            gram = tiles.padded(whole.unflatten(0, (parts, -1)).unflatten(-1, (parts, -1)).transpose(1, 2))
        gains = torch.tensor([_gains(layer) for layer in layers], dtype=A.real_dtype).numpy()
        columns = tiles.padded(torch.stack([torch.ones_like(A.unit[0, 0]), 1 / A.unit[0, 0]]))
        sizes = np.array([A.M, A.N, parts], gains.dtype)
        self.stack = lamp_sbl.Stack(A_stack, B_stack, gram, np.array(which), gains, columns, sizes)
        self.N, self.sizes, self.column_scale = A.N, (float(A.M), float(A.N), float(min(A.M, A.N))), columns[1]

    def __call__(self, y: np.ndarray, job: Job) -> tiles.Answers | None:
        stack, L = self.stack, y.shape[1]
        solve = lamp_sbl_sparse.solve if len(stack.gram) and not job.copies else lamp_sbl.solve
        solve = partial(solve, stack, job.limit, tiles.places(stack.B[0], L))
        return tiles.run(solve, y, self.N, (job.copies, 0), 2 * job.limit * L * stack.B[0].size)


def _place(known: dict[tuple, tuple[int, np.ndarray]], slots: list[torch.nn.Module], make: Any) -> int:
    """Among the `known` matrices, which layers share if their slots have the same weights."""
    key = tuple(id(weight) for slot in slots for weight in slot.parameters())
    if key not in known:
        known[key] = len(known), tiles.real_form(make().dense()[0])
    return known[key][0]


def _gains(layer: Any) -> list[float]:
    own, update, law = layer.gains(), layer.update, layer.update.m_step.gains()
    first = [own.step, own.onsager, update.gains().r_var, update.m_step.cut]
    return [*map(float, first), *(float(getattr(law, name)) for name in PowerLawGains._fields)]
