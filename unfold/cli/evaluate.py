"""`python evaluate.py` and `unfold-evaluate`."""

from unfold.cli.overrides import launch
from unfold.evaluation.run import run
from unfold.evaluation.suitability import problem_asked_for
from unfold.network.checkpoint import load, newest_run
from unfold.settings.config import EvaluateConfig
from unfold.settings.resolving import Settings, resolve


def main() -> None:
    launch(EvaluateConfig, task)


def task(said: Settings, composed: Settings) -> None:
    config = resolve(EvaluateConfig, said, composed)
    if config.checkpoint is None and config.methods is None:
        config.checkpoint = str(newest_run())
        print(f"Evaluating the newest run, {config.checkpoint}")
    network = None if config.checkpoint is None else load(config.checkpoint)
    run(config, problem_asked_for(config, said, network), network)
