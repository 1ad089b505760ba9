"""One training step, from drawing the data to Adam's update, with nothing in it that waits for the host."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from unfold.layers.slots import slots_of
from unfold.machine.compilation import Compiled
from unfold.machine.graphs import capture
from unfold.network.network import Network
from unfold.problems.source import Source
from unfold.settings.config import TrainingConfig
from unfold.training.ranks import Ranks
from unfold.training.stages import Stage, errors, loss_of

WARM_UP_STEPS = 10


class Step:
    """The step of one stage. On one GPU it is captured as a CUDA graph; several ranks average their gradients."""

    def __init__(
        self, network: Network, problem: Source, stage: Stage, config: TrainingConfig, ranks: Ranks, call: Callable
    ) -> None:
        self.network, self.problem, self.stage, self.config, self.ranks = network, problem, stage, config, ranks
        self.call, device = call, network.device
        self.generator = torch.Generator(device)
        self.clock = torch.zeros((), device=device)  # steps taken in this stage
        self.skip = torch.zeros((), device=device)  # 1 keeps a step from the weights
        self.rehearsing = torch.zeros((), device=device)

        matrices = {p for slot in slots_of(network) if slot.at_matrix_rate for p in slot.parameters()}
        to_learn = 0 if problem.config.mismatch_redraw else problem.config.mismatch  # how far A_t has to move
        self.rates = [config.lr * stage.lr_scale, (config.matrix_lr + to_learn / 20) * stage.lr_scale]
        groups = [
            {"params": [p for p in stage.parameters if (p in matrices) == wanted], "lr": torch.zeros((), device=device)}
            for wanted in (False, True)
        ]
        self.graphed = device.type == "cuda" and config.cuda_graph and problem.capturable and ranks.count == 1
        self.optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True, capturable=self.graphed)
        self.optimizer.found_inf = self.skip  # type: ignore[attr-defined]  # the flag that loss scaling skips steps by

        self.run: Callable[[], Tensor] | None = None

    def restore(self, state: dict) -> None:
        """Take up Adam's moments from a stopped run."""
        parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
        for index, moments in state.items():
            self.optimizer.state[parameters[index]] = {k: v.to(self.clock.device) for k, v in moments.items()}

    def take(self, count: int, first: int, seed: int) -> Tensor:
        """`count` steps, the first being number `first` of the stage. Returns the last loss."""
        if self.run is None:
            self.rehearsing.fill_(1)
            self.run = capture(self.step, self.generator) if self.graphed else self.step
            self.rehearsing.fill_(0)
        self.clock.fill_(first)
        self.generator.manual_seed(seed)
        for _ in range(count):
            loss = self.run()
        return loss

    def step(self) -> Tensor:
        stage, config = self.stage, self.config
        batch = self.problem.draw(math.ceil(config.batch_size / self.ranks.count), self.generator)
        loss = loss_of(errors(self.network, batch, stage.depth, stage.first_output, self.call), stage, config.loss)
        if not loss.requires_grad:  # no parameter reaches the output, as in a first layer that has no M-step yet
            return loss
        for parameter in stage.parameters:
            parameter.grad = None  # first, so that the new gradients can take their memory
        found = zip(stage.parameters, torch.autograd.grad(loss, stage.parameters, allow_unused=True))
        gradients = {parameter: gradient.contiguous() for parameter, gradient in found if gradient is not None}
        loss = loss.detach()
        if self.ranks.count > 1:
            flat = self.ranks.mean(nn.utils.parameters_to_vector([loss.float(), *gradients.values()]))
            loss, *parts = flat.split([1, *(parameter.numel() for parameter in gradients)])
            gradients = {parameter: part.view_as(parameter) for parameter, part in zip(gradients, parts)}
        for parameter, gradient in gradients.items():
            parameter.grad = gradient

        norm = nn.utils.clip_grad_norm_(list(gradients), 1.0)
        self.skip.copy_(~(norm + loss.sum()).isfinite() | (self.rehearsing > 0))
        self.clock += 1
        schedule = (self.clock / WARM_UP_STEPS).clamp_max(1) * torch.cos(
            (self.clock - 1) * (math.pi / 2 / stage.steps)
        ) ** 2
        for group, rate in zip(self.optimizer.param_groups, self.rates):
            torch.mul(schedule, rate, out=group["lr"])
        self.optimizer.step()
        return loss


def layer_caller(config: TrainingConfig) -> Callable:
    """How a run's steps call a layer."""
    return Compiled(_call, dynamic=False) if config.compile else _call


def _call(layer: nn.Module, state: tuple, measurement: tuple) -> tuple:
    return layer(state, measurement)
