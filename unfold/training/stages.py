"""The schedule of a run, the loss of each stage, and how far a run has come."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from unfold.algebra import abs2
from unfold.layers.slots import slots_of
from unfold.network.network import Network
from unfold.problems.source import Batch
from unfold.settings.config import TrainingConfig


class Stage(NamedTuple):
    name: str
    depth: int
    parameters: list[nn.Parameter]  # all others are frozen
    steps: int
    lr_scale: float
    earlier_weight: float  # of each earlier layer's loss; 0 leaves those layers' outputs out
    warm_start: bool  # the newest layer starts as a copy of the one before

    @property
    def first_output(self) -> int:
        return 0 if self.earlier_weight else self.depth - 1


def plan(network: Network, config: TrainingConfig) -> list[Stage]:
    """One stage per layer (Algorithm 2 of the SBL paper), then one for all layers together.

    A tied network grows in depth with nothing frozen.
    """
    stages = []
    for position in range(network.depth if config.steps else 0):
        own = [p for p in network.layer(position).parameters() if p.requires_grad]
        shared = position > 0 and bool({*own} & {*network.layer(position - 1).parameters()})
        name, weight = f"layer {position + 1}/{network.depth}", config.earlier_weight if shared else 0.0
        stages.append(Stage(name, position + 1, own, config.steps, 1.0, weight, position > 0 and not network.tied))
    done = {p for slot in slots_of(network) if slot.only_layerwise and config.steps for p in slot.parameters()}
    every = [p for p in network.parameters() if p.requires_grad and p not in done]
    if config.joint_steps:
        scale = config.joint_lr_scale if config.steps else 1.0
        stages.append(Stage("joint", network.depth, every, config.joint_steps, scale, config.earlier_weight, False))
    return stages


def errors(network: Network, batch: Batch, depth: int, first: int = 0, call: Callable = nn.Module.__call__) -> Tensor:
    """The NMSE of each layer from `first` on, in each group of the batch: (layers, groups)."""
    measurement = batch.seen_by(network.layer(0))
    outputs = torch.stack([state.x for state in network.states(measurement, depth, call)][first:])
    unit = batch.signal.abs().amax().clamp_min(1e-30)  # keeps the squares in range
    error = abs2((measurement.signal(outputs) - batch.signal) / unit).reshape(depth - first, batch.groups, -1).sum(-1)
    return error / abs2(batch.signal / unit).reshape(batch.groups, -1).sum(-1).clamp_min(1e-30)


def loss_of(nmse: Tensor, stage: Stage, loss: str) -> Tensor:
    """The newest layer's loss plus `earlier_weight` times each earlier one's, so that every depth stays useful."""
    losses = ((nmse + 1e-11).log() if loss == "log_mse" else nmse).mean(-1)
    return losses[-1] + stage.earlier_weight * losses[:-1].sum()


@torch.no_grad()
def validation_errors(network: Network, batches: Sequence[Batch], depth: int) -> Tensor:
    """(layers, groups) over all batches. Those that are one group each count as one together."""
    nmse = torch.cat([errors(network, batch, depth).double() for batch in batches], -1).nan_to_num(math.inf, math.inf)
    if all(batch.groups == 1 for batch in batches):
        sizes = nmse.new_tensor([len(batch.signal) for batch in batches])
        return nmse @ (sizes / sizes.sum())[:, None]
    return nmse


def decibels(nmse: Tensor) -> list[float]:
    return (10 * nmse.log10()).mean(-1).tolist()


@dataclass
class Progress:
    """With the weights and Adam's moments, all that is needed to go on exactly as if never stopped."""

    untrained_db: list[float] = field(default_factory=list)
    stage: int = 0
    step: int = 0  # within the stage
    total_steps: int = 0
    best_step: int = 0
    best_score: float = math.inf
    best_weights: list[Tensor] = field(default_factory=list)
    optimizer: dict[str, Any] | None = None

    def planned_steps(self, stages: list[Stage]) -> int:
        """With those that earlier stages left out when their patience ran out."""
        return sum(stage.steps for stage in stages[: self.stage]) + self.step
