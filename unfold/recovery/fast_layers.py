"""The pretrained `vamp_sbl` layer, run on a whitened measurement."""

from functools import cache

import numpy as np
import torch

from unfold.layers.base import Fused, Job
from unfold.layers.vamp_sbl import VampSbl
from unfold.machine.arithmetic import may_fuse, plain_arithmetic
from unfold.measurement import Measurement
from unfold.network.checkpoint import load
from unfold.operators.base import Operator, once
from unfold.settings.paths import PRETRAINED
from unfold.solving.driver import iterate
from unfold.solving.shortcut import as_array, noise_array
from unfold.solving.solution import Solution, Status

QUIET_LAYERS = 16


@cache
def _shipped(device: torch.device, quiet: int) -> VampSbl:
    layer = load(PRETRAINED / "vamp_sbl.ckpt").to(device).layer(0)
    assert isinstance(layer, VampSbl)
    layer.quiet = quiet
    return layer


@once
def shipped_kernel(A: Operator, quiet: int, whitened: bool) -> Fused | None:
    layer = _shipped(A.device, quiet)
    with plain_arithmetic():
        return layer.fused([layer], A, whitened) if A.shared and A.device.type == "cpu" else None


def fast_layers(measurement: Measurement, iterations: int | None = None, incidental: bool = False) -> Solution:
    """So many iterations, or else until each vector settles."""
    return _run(measurement, 0, iterations or VampSbl.max_iterations, iterations is not None, incidental)


def quiet_layers(measurement: Measurement) -> Solution:
    """The same from a start with little noise, which cannot take much of the signal for noise."""
    return _run(measurement, QUIET_LAYERS, QUIET_LAYERS + VampSbl.max_iterations, False)


def _run(measurement: Measurement, quiet: int, limit: int, exact: bool, incidental: bool = False) -> Solution:
    y, kernel = measurement.y, shipped_kernel(measurement.operator, quiet, True) if may_fuse() else None
    job = Job(limit, exact, 1, noise_array(measurement.noise_var) if kernel else np.empty(0), incidental)
    if kernel is None or (answers := kernel(as_array(y, y.dtype), job)) is None:
        return iterate([_shipped(y.device, quiet)], measurement, limit, exact)
    x, x_var, nonzero, figures = map(torch.from_numpy, answers)
    unit, iterations, settled, noise_var, *_ = figures.view(-1, len(y), 1, 1)
    status = (settled == 0) * Status.UNSETTLED
    return Solution(x, x_var, (noise_var * unit**2).to(x_var.dtype), iterations.long(), status, nonzero)
