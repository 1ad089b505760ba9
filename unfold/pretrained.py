"""What `recover` does by default."""

from functools import cache

import torch

from unfold.checkpoint import load
from unfold.driver import Solution, iterate
from unfold.measurement import Measurement
from unfold.network import Network
from unfold.paths import PRETRAINED


@cache
def shipped(name: str, device: torch.device) -> Network:
    return load(PRETRAINED / f"{name}.ckpt").to(device)


def solve(measurement: Measurement, iterations: int | None) -> Solution:
    fast = shipped("vamp_sbl", measurement.y.device)
    layer = fast.layer(0)
    return iterate(fast.layer, layer.prepare(measurement), iterations or layer.max_iterations, iterations is not None)
