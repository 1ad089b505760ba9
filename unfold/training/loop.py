"""The stage schedule on Lightning, which launches the ranks and joins their gradients.

A Lightning step is one round: some optimiser steps on data that depend only on the round's number, then a validation.
"""

import itertools
import logging
import math
import signal
import sys
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from unfold.network import checkpoint
from unfold.network.network import Network
from unfold.problems import seeds
from unfold.problems.source import Batch, Source
from unfold.settings.config import TrainingConfig
from unfold.training.stages import Progress, Stage, decibels, loss_of, plan, validation_errors
from unfold.training.step import Step, layer_caller

SAVE_EVERY_SECONDS = 2.0


class Stagewise(lightning.LightningModule):
    def __init__(
        self,
        network: Network,
        problem: Source,
        config: TrainingConfig,
        progress: Progress,
        validation: list[Batch],
        folder: Path,
        quiet: bool,
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.network, self.problem, self.config, self.progress = network, problem, config, progress
        self.validation, self.folder, self.quiet = validation, folder, quiet
        self.stages = plan(network, config)
        self.stepper: Step | None = None
        self.call = layer_caller(config)
        self.next_save, self.terminated = 0.0, False
        self.callers_handler = signal.getsignal(signal.SIGTERM)
        self.events: SummaryWriter | None = None
        self.opened = ExitStack()

    def configure_optimizers(self) -> None:
        """Each stage makes its own."""

    def on_train_start(self) -> None:
        total, done = sum(stage.steps for stage in self.stages), self.planned_steps_done()
        hidden = self.quiet or not self.trainer.is_global_zero
        pause = 0.1 if sys.stderr.isatty() else 10
        bar = tqdm(total=total, initial=done, unit="step", disable=hidden, leave=False, mininterval=pause)
        self.bar = self.opened.enter_context(bar)
        if self.trainer.is_global_zero:
            events = SummaryWriter(str(self.folder), purge_step=self.progress.total_steps + 1)
            self.events = self.opened.enter_context(events)
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self.note_termination)  # Lightning puts the caller's back

    def note_termination(self, *details: Any) -> None:
        """The ranks stop after the round. Lightning's own handler would broadcast amid the round's all-reduces."""
        self.terminated = True
        if callable(self.callers_handler):
            self.callers_handler(*details)

    def planned_steps_done(self) -> int:
        return sum(stage.steps for stage in self.stages[: self.progress.stage]) + self.progress.step

    def training_step(self, *_: Any) -> None:
        progress, stage = self.progress, self.stages[self.progress.stage]
        self.stepper = self.stepper or self.begin(stage)
        count = min(self.config.validate_every, stage.steps - progress.step)
        seed = seeds.seed_of(self.problem.seed, seeds.TRAIN, progress.total_steps, self.global_rank)
        started = time.perf_counter()
        loss = self.stepper.take(count, progress.step, seed).item()
        step_ms = 1e3 * (time.perf_counter() - started) / count
        progress.step += count
        progress.total_steps += count

        nmse_db = self.validate(stage)
        metrics = {f"nmse_db/layer_{layer:02}": value for layer, value in enumerate(nmse_db, 1)}
        if self.events is not None:
            for tag, value in {"loss": loss, "step_ms": step_ms, **metrics}.items():
                self.events.add_scalar(tag, value, progress.total_steps)
        if progress.step == stage.steps or progress.step - progress.best_step >= self.config.patience:
            self.finish(stage)
        self.bar.set_description(f"{stage.name}, NMSE {nmse_db[-1]:.2f} dB", refresh=False)
        self.bar.update(self.planned_steps_done() - self.bar.n)

        if self.trainer.strategy.reduce_boolean_decision(self.terminated, all=False):
            self.terminated = self.trainer.should_stop = True
        self.trainer.should_stop |= progress.stage == len(self.stages)
        if self.trainer.should_stop or time.monotonic() > self.next_save:
            self.save()

    def begin(self, stage: Stage) -> Step:
        """Freeze all but the stage's parameters. A stage's start counts as its first candidate for the best."""
        self.network.requires_grad_(False)
        for parameter in stage.parameters:
            parameter.requires_grad_(True)
        if self.progress.step == 0:
            if stage.warm_start:
                self.network.layer(stage.depth - 1).load_state_dict(self.network.layer(stage.depth - 2).state_dict())
            self.validate(stage)
        else:
            self.rescore(stage)
        average = self.trainer.strategy.reduce if self.trainer.world_size > 1 else None
        stepper = Step(self.network, self.problem, stage, self.config, average, self.call)
        stepper.restore(self.progress.optimizer or {})
        return stepper

    def rescore(self, stage: Stage) -> None:
        """Score a resumed stage's best weights anew, as another device draws another validation set.

        That also derives from the matrix what must be at hand before a step is compiled and captured.
        """
        current = _copies(stage.parameters)
        _assign(stage.parameters, self.progress.best_weights)
        self.progress.best_score = self.score(stage)[0]
        _assign(stage.parameters, current)

    def score(self, stage: Stage) -> tuple[float, Tensor]:
        """The validation loss, in which all ranks follow the first, and the NMSE by layer."""
        nmse = validation_errors(self.network, self.validation, stage.depth)
        loss = loss_of(nmse[stage.first_output :], stage, self.config.loss).item()
        return self.trainer.strategy.broadcast(min(math.inf, loss)), nmse

    def validate(self, stage: Stage) -> list[float]:
        """The NMSE by layer. Keeps the weights if they are the stage's best."""
        (score, nmse), progress = self.score(stage), self.progress
        if score < progress.best_score or progress.step == 0:
            progress.best_score, progress.best_step = score, progress.step
            progress.best_weights = _copies(stage.parameters)
        return decibels(nmse)

    def finish(self, stage: Stage) -> None:
        _assign(stage.parameters, self.progress.best_weights)
        self.network.zero_grad()
        progress, self.stepper = self.progress, None
        progress.stage, progress.step, progress.best_weights, progress.optimizer = progress.stage + 1, 0, [], None

    def save(self) -> None:
        """Write the resumable state, but spend no more than a twentieth of the time on that."""
        started = time.monotonic()
        if self.trainer.is_global_zero:
            moments = self.stepper and self.stepper.optimizer.state_dict()["state"]
            progress = vars(self.progress) | {"optimizer": moments}
            path = self.folder / checkpoint.STATE_FILE
            checkpoint.save(self.network, path, progress=progress)
        self.next_save = time.monotonic() + max(SAVE_EVERY_SECONDS, 20 * (time.monotonic() - started))


def _copies(parameters: Sequence[Tensor]) -> list[Tensor]:
    return [parameter.detach().clone() for parameter in parameters]


@torch.no_grad()
def _assign(parameters: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for parameter, value in zip(parameters, values, strict=True):
        parameter.copy_(value)


def fit(module: Stagewise, devices: list[torch.device]) -> None:
    """Run the remaining stages, with one rank on each device. SIGTERM ends in SystemExit with the shell's status."""
    if module.progress.stage == len(module.stages):
        return
    on_gpu = devices[0].type == "cuda"
    with _muted_lightning(), module.opened, torch.cuda.device(module.network.device if on_gpu else -1):
        trainer = lightning.Trainer(
            accelerator=devices[0].type,
            devices=[device.index for device in devices] if on_gpu else len(devices),
            strategy="ddp" if len(devices) > 1 else "auto",
            plugins=[LightningEnvironment()],  # one job of a cluster's array is not a rank
            max_epochs=1,
            logger=False,  # Lightning's loggers take such a job for one all the same, and write nothing
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        try:
            trainer.fit(module, itertools.count())
        except SIGTERMException:
            module.terminated = True
        except SystemExit as stop:
            if isinstance(stop.__context__, KeyboardInterrupt):  # Lightning would end a notebook's kernel
                raise stop.__context__ from None
            raise
    if module.terminated:
        raise SystemExit(143)


@contextmanager
def _muted_lightning() -> Iterator[None]:
    with warnings.catch_warnings(), ExitStack() as levels:
        warnings.filterwarnings("ignore", module="lightning")
        for logger in map(logging.getLogger, ("lightning.pytorch", "lightning.fabric")):
            levels.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield
