"""Add a layer and train it: iterative hard thresholding with a learned, smooth threshold."""

import sys
from typing import NamedTuple

import torch

import unfold

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 100


class State(NamedTuple):
    x: torch.Tensor  # (batch, snapshots, N)


class SmoothThreshold(unfold.Layer):
    def __init__(self):
        super().__init__()
        self.log_step = torch.nn.Parameter(torch.tensor(0.0))
        self.log_threshold = torch.nn.Parameter(torch.tensor(-1.0))

    def init(self, measurement):
        return State(measurement.zeros())

    def forward(self, state, measurement):
        r = state.x + self.log_step.exp() * measurement.operator.H(measurement.residual(state.x))
        size = (r.abs() / self.log_threshold.exp()) ** 4
        return State(r * size / (1 + size))


net = unfold.train(SmoothThreshold, layers=8, steps=steps, joint_steps=4 * steps)
unfold.evaluate(net, methods=["amp", "vamp"], trials=10 * steps)
