"""`python evaluate.py` and `unfold-evaluate`."""

from pathlib import Path

from unfold.cli.overrides import launch
from unfold.errors import require
from unfold.evaluation.run import run
from unfold.evaluation.suitability import problem_asked_for
from unfold.network.checkpoint import MODEL_FILE, load
from unfold.settings.config import EvaluateConfig
from unfold.settings.resolving import Settings, resolve


def main() -> None:
    launch(EvaluateConfig, task)


def task(said: Settings, composed: Settings) -> None:
    config = resolve(EvaluateConfig, said, composed)
    if config.checkpoint is None and config.methods is None:
        models = [*Path("checkpoints").glob(f"*/{MODEL_FILE}"), *Path("checkpoints").glob(f"*/*/{MODEL_FILE}")]
        require(models, "no finished run under checkpoints/: train one, or name checkpoint= or methods=")
        config.checkpoint = str(max(models, key=lambda path: path.stat().st_mtime).parent)
        print(f"Evaluating the newest run, {config.checkpoint}")
    network = None if config.checkpoint is None else load(config.checkpoint)
    run(config, problem_asked_for(config, said, network), network)
