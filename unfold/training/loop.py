"""The stage schedule on Lightning, which launches the ranks, handles signals and owns the logger.

A Lightning step is one round: some optimiser steps on data that depend only on the round's number, then a validation.
"""

import itertools
import logging
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException
from tqdm import tqdm

from unfold import checkpoint
from unfold.config import TrainingConfig
from unfold.network import Network
from unfold.problems import seeds
from unfold.problems.source import Batch, Source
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
        self.next_save = 0.0

    def configure_optimizers(self) -> None:
        """Each stage makes its own."""

    def on_train_start(self) -> None:
        total, done = sum(stage.steps for stage in self.stages), self.planned_steps_done()
        hidden = self.quiet or not self.trainer.is_global_zero
        pause = 0.1 if sys.stderr.isatty() else 10
        self.bar = tqdm(total=total, initial=done, unit="step", disable=hidden, leave=False, mininterval=pause)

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
        for logger in self.loggers:
            logger.log_metrics({"loss": loss, "step_ms": step_ms, **metrics}, progress.total_steps)
        if progress.step == stage.steps or progress.step - progress.best_step >= self.config.patience:
            self.finish(stage)
        self.bar.set_description(f"{stage.name}, NMSE {nmse_db[-1]:.2f} dB", refresh=False)
        self.bar.update(self.planned_steps_done() - self.bar.n)

        self.trainer.should_stop = progress.stage == len(self.stages)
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
        else:  # what derives from the matrix must be at hand before a step is compiled and captured
            validation_errors(self.network, self.validation[:1], stage.depth)
        average = self.trainer.strategy.reduce if self.trainer.world_size > 1 else None
        stepper = Step(self.network, self.problem, stage, self.config, average, self.call)
        stepper.restore(self.progress.optimizer or {})
        return stepper

    def validate(self, stage: Stage) -> list[float]:
        """The NMSE by layer. Keeps the weights if they are the stage's best; all ranks follow the first one's score."""
        nmse, progress = validation_errors(self.network, self.validation, stage.depth), self.progress
        score = self.trainer.strategy.broadcast(loss_of(nmse[stage.first_output :], stage, self.config.loss).item())
        if score < progress.best_score or progress.step == 0:
            progress.best_score, progress.best_step = min(float("inf"), score), progress.step
            progress.best_weights = [parameter.detach().clone() for parameter in stage.parameters]
        return decibels(nmse)

    @torch.no_grad()
    def finish(self, stage: Stage) -> None:
        for parameter, best in zip(stage.parameters, self.progress.best_weights):
            parameter.copy_(best)
            parameter.grad = None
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

    def on_train_end(self) -> None:
        self.bar.close()


def fit(module: Stagewise, device: torch.device) -> None:
    """Run the remaining stages. A signal ends in SystemExit with the shell's usual status."""
    if module.progress.stage == len(module.stages):
        return
    devices = module.config.devices
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning")
        trainer = lightning.Trainer(
            accelerator=device.type,
            devices=[device.index] if device.type == "cuda" and devices == 1 else devices,
            strategy="ddp" if devices > 1 else "auto",
            plugins=[LightningEnvironment()],  # one job of a cluster's array is not a rank
            max_epochs=1,
            logger=TensorBoardLogger(
                module.folder, "", "", default_hp_metric=False, purge_step=module.progress.total_steps + 1
            ),
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        try:
            trainer.fit(module, itertools.count())
        except SIGTERMException:
            raise SystemExit(143) from None
        except SystemExit:  # how Lightning passes on Ctrl-C
            raise SystemExit(130) from None
