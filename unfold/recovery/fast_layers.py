"""The pretrained `vamp_sbl` layer, run on a whitened measurement."""

from functools import cache

import torch

from unfold.layers.vamp_sbl import VampSbl
from unfold.measurement import Measurement
from unfold.network.checkpoint import load
from unfold.settings.paths import PRETRAINED
from unfold.solving.driver import iterate
from unfold.solving.solution import Solution

QUIET_LAYERS = 16


@cache
def _shipped(device: torch.device, quiet: int) -> VampSbl:
    layer = load(PRETRAINED / "vamp_sbl.ckpt").to(device).layer(0)
    assert isinstance(layer, VampSbl)
    layer.quiet = quiet
    return layer


def fast_layers(measurement: Measurement, iterations: int | None = None) -> Solution:
    """So many iterations, or else until each vector settles."""
    layer = _shipped(measurement.y.device, 0)
    return iterate([layer], measurement, *layer.budget(measurement.operator.N, iterations))


def quiet_layers(measurement: Measurement) -> Solution:
    """The same from a start with little noise, which cannot take much of the signal for noise."""
    layer = _shipped(measurement.y.device, QUIET_LAYERS)
    return iterate([layer], measurement, QUIET_LAYERS + layer.max_iterations, False)
