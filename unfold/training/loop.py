"""The stages in rounds: some optimiser steps on data that depend only on the round's number, then a validation."""

import math
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from unfold.network import checkpoint
from unfold.network.network import Network
from unfold.problems import seeds
from unfold.problems.source import Batch, Source
from unfold.settings.config import TrainingConfig
from unfold.training.ranks import Ranks
from unfold.training.stages import Progress, Stage, decibels, loss_of, plan, validation_errors
from unfold.training.step import Step, layer_caller

SAVE_EVERY_SECONDS = 2.0


@dataclass
class Stagewise:
    network: Network
    problem: Source
    config: TrainingConfig
    progress: Progress
    validation: list[Batch]
    ranks: Ranks
    folder: Path
    stepper: Step | None = None
    next_save: float = 0.0

    def fit(self, quiet: bool) -> None:
        """Run the remaining stages. SIGTERM ends all ranks after their round, in SystemExit with the shell's status."""
        progress, stages, call = self.progress, plan(self.network, self.config), layer_caller(self.config)
        if progress.stage == len(stages):
            return
        first, total, pause = self.ranks.rank == 0, sum(s.steps for s in stages), 0.1 if sys.stderr.isatty() else 10
        bar = {"unit": "step", "disable": quiet or not first, "leave": False, "mininterval": pause}
        with (
            tqdm(total=total, initial=progress.planned_steps(stages), **bar) as shown,
            SummaryWriter(str(self.folder), purge_step=progress.total_steps + 1) if first else nullcontext() as events,
            _noted_termination() as terminated,
        ):
            while progress.stage < len(stages):
                stage = stages[progress.stage]
                scalars = self.take_round(stage, call)
                if events:
                    for tag, value in scalars.items():
                        events.add_scalar(tag, value, progress.total_steps)
                shown.set_description(f"{stage.name}, NMSE {scalars[_tag(stage.depth)]:.2f} dB", refresh=False)
                shown.update(progress.planned_steps(stages) - shown.n)
                stopping = self.ranks.any(terminated.is_set())
                if first and (stopping or progress.stage == len(stages) or time.monotonic() > self.next_save):
                    self.save()
                if stopping:
                    break
        if stopping or terminated.is_set():
            raise SystemExit(143)

    def take_round(self, stage: Stage, call: Callable) -> dict[str, float]:
        """Returns what TensorBoard shows of it."""
        progress, self.stepper = self.progress, self.stepper or self.begin(stage, call)
        count = min(self.config.validate_every, stage.steps - progress.step)
        seed = seeds.seed_of(self.problem.seed, seeds.TRAIN, progress.total_steps, self.ranks.rank)
        started = time.perf_counter()
        loss = self.stepper.take(count, progress.step, seed).item()
        step_ms = 1e3 * (time.perf_counter() - started) / count
        progress.step += count
        progress.total_steps += count
        nmse_db = self.validate(stage)
        if progress.step == stage.steps or progress.step - progress.best_step >= self.config.patience:
            self.finish(stage)
        return {"loss": loss, "step_ms": step_ms} | {_tag(layer): value for layer, value in enumerate(nmse_db, 1)}

    def begin(self, stage: Stage, call: Callable) -> Step:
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
        stepper = Step(self.network, self.problem, stage, self.config, self.ranks, call)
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
        return self.ranks.from_first(min(math.inf, loss)), nmse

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
        progress = vars(self.progress) | {"optimizer": self.stepper and self.stepper.optimizer.state_dict()["state"]}
        checkpoint.save(self.network, self.folder / checkpoint.STATE_FILE, progress=progress)
        self.next_save = time.monotonic() + max(SAVE_EVERY_SECONDS, 20 * (time.monotonic() - started))


def _tag(layer: int) -> str:
    return f"nmse_db/layer_{layer:02}"


def _copies(parameters: Sequence[Tensor]) -> list[Tensor]:
    return [parameter.detach().clone() for parameter in parameters]


@torch.no_grad()
def _assign(parameters: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for parameter, value in zip(parameters, values, strict=True):
        parameter.copy_(value)


@contextmanager
def _noted_termination() -> Iterator[threading.Event]:
    """SIGTERM only sets the event, and calls any handler of the caller's. Only the main thread can take signals."""
    terminated, callers_handler = threading.Event(), signal.getsignal(signal.SIGTERM) or signal.SIG_DFL

    def note(*details: Any) -> None:
        terminated.set()
        if callable(callers_handler):
            callers_handler(*details)

    with ExitStack() as handlers:
        if threading.current_thread() is threading.main_thread():
            handlers.callback(signal.signal, signal.SIGTERM, callers_handler)
            signal.signal(signal.SIGTERM, note)
        yield terminated
