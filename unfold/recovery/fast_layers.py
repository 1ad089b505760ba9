"""The pretrained `vamp_sbl` layer, run on a whitened measurement."""

from functools import cache

import torch
from torch import Tensor

from unfold.layers.base import Layer
from unfold.layers.vamp_sbl import VampSblState
from unfold.measurement import Measurement
from unfold.network.checkpoint import load
from unfold.settings.paths import PRETRAINED
from unfold.solving.driver import iterate
from unfold.solving.solution import Solution

QUIET_LAYERS = 16


@cache
def _layer(device: torch.device) -> Layer:
    return load(PRETRAINED / "vamp_sbl.ckpt").to(device).layer(0)


def fast_layers(measurement: Measurement, iterations: int | None = None) -> Solution:
    """So many iterations, or else until each vector settles."""
    layer = _layer(measurement.y.device)
    return iterate(lambda _: layer, measurement, iterations or layer.max_iterations, iterations is not None)


def quiet_layers(measurement: Measurement) -> Solution:
    """The same from a start with little noise, which cannot take much of the signal for noise."""
    layer = _layer(measurement.y.device)
    held = _HeldNoise(layer)
    return iterate(
        lambda done: held if done < QUIET_LAYERS else layer, measurement, QUIET_LAYERS + layer.max_iterations, False
    )


class _HeldNoise(Layer):
    """A fast layer whose noise variance is put back to 40 dB below y before each iteration."""

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self.layer = layer

    def init(self, measurement: Measurement) -> VampSblState:
        return self.layer.init(measurement)

    def forward(self, state: VampSblState, measurement: Measurement) -> VampSblState:
        Phi = measurement.operator
        return self.layer(state._replace(noise_var=measurement.full(1e-4) * Phi.N / Phi.rank()), measurement)

    def settled(self, before: VampSblState, after: VampSblState, measurement: Measurement) -> Tensor:
        return measurement.full(0.0).bool()
