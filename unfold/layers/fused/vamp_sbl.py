"""`VampSbl` layers as their kernel takes them."""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unfold.formulas.power_law import PowerLawGains
from unfold.formulas.vamp_sbl import VampSblGains
from unfold.kernels import tiles
from unfold.kernels import vamp_sbl as kernel
from unfold.kernels.vamp_sbl_steps import VECTOR
from unfold.layers.base import Job
from unfold.layers.parts.rotated import constant_features
from unfold.operators.base import Operator, once


class FusedVampSbl:
    """On the user's A and y or, if `whitened`, on a measurement that already is."""

    def __init__(self, layers: Sequence[Any], A: Operator, whitened: bool = False) -> None:
        self.first = weakref.proxy(layers[0])  # an operator keeps this, but must not keep the layers
        self.Phi = A if whitened else A.normalised(True).rotation(False).Phi
        self.arrays = _rotated(A, whitened)
        each = [_weights(layer) for layer in layers]
        self.weights = kernel.Weights(*(torch.stack(part).to(A.real_dtype).numpy() for part in zip(*each)))
        self.sizes = float(self.Phi.measurements()), float(A.N), float(self.Phi.rank())
        self.column_scale = self.arrays.columns[1]

    def __call__(self, y: np.ndarray, job: Job) -> tiles.Answers | None:
        Phi, L, first = self.Phi, y.shape[1], self.first
        constants = _constants(Phi, L * (1 + Phi.dtype.is_complex), len(job.noise_var) > 0)
        task = kernel.Task(job.limit, job.exact, first.quiet, float(first.tolerance), job.noise_var, constants)
        record, places = VECTOR[constants.dtype], tiles.places(self.arrays.Phi, L)

        def solve(y: np.ndarray, answers: tiles.Answers, start: int, end: int) -> None:
            vectors = np.empty(min(places, end - start), record)
            kernel.solve(self.arrays, self.weights, task, vectors, y, answers, start, end)

        cost = 2 * (job.limit if job.exact else 10 + first.quiet) * L * self.arrays.Phi.size
        return tiles.run(solve, y, Phi.N, (job.copies, job.copies), cost, job.incidental)


@once
def _rotated(A: Operator, whitened: bool) -> kernel.Rotated:
    if whitened:
        Phi, U_adjoint, scale = A, torch.eye(A.M, dtype=A.dtype), torch.ones(1)
    else:
        U, Phi = A.normalised(True).rotation(False)
        assert Phi.unit is not None
        U_adjoint, scale = U.H.dense()[0], 1 / Phi.unit[0, 0]
    rest_row = len(U_adjoint) if len(U_adjoint) < Phi.M else -1
    U_adjoint = torch.nn.functional.pad(U_adjoint, (0, 0, 0, Phi.M - len(U_adjoint)))
    squares, ones = Phi.row_energy(), torch.ones(Phi.N, dtype=A.real_dtype)
    rows = torch.cat([squares, Phi.row_weight(), squares > 0, Phi.power_weights()], 1)[0]
    sizes = torch.tensor([Phi.N, Phi.rank(), Phi.load(), 1 + A.dtype.is_complex], dtype=A.real_dtype).numpy()
    forward = tiles.real_form(Phi.dense()[0])
    adjoint = tiles.real_form(Phi.H.dense()[0]) if tiles.is_small(forward) else forward[:0]
    matrices = tiles.real_form(U_adjoint, interleaved=True), forward, adjoint
    return kernel.Rotated(
        *matrices, tiles.padded(rows), tiles.padded(torch.stack([ones, scale * ones])), sizes, rest_row
    )


@once
def _constants(Phi: Operator, D: int, noise_known: bool) -> np.ndarray:
    return np.append(constant_features(Phi, D, noise_known).numpy(), np.float32(1))


def _weights(layer: Any) -> tuple[Tensor, ...]:
    """A checkpoint may hold its gains in any order, and leave some fixed."""
    slots: dict[Any, Any] = {VampSblGains: layer.gains, PowerLawGains: layer.m_step.gains}
    wanted = [(slot, name) for kind, slot in slots.items() for name in kind._fields]
    places = [wanted.index((slot, name)) for slot in slots.values() for name in slot.starts]
    starts, theta = torch.zeros(2, kernel.GAINS, dtype=torch.float64)
    starts[: len(wanted)] = torch.tensor([getattr(slot.start, name) for slot, name in wanted])
    theta[places] = torch.cat([slot.theta for slot in slots.values()]).double()
    if layer.controller is None:
        return starts, theta, torch.zeros(kernel.FEATURES, 0), torch.zeros(0, kernel.GAINS)
    inner, bias, outer = layer.controller.weights(torch.float64)
    outputs = outer.new_zeros(kernel.GAINS, len(bias))
    outputs[places] = outer
    return starts, theta, torch.cat([inner.T, bias[None]]).contiguous(), outputs.T.contiguous()
