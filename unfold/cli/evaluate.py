"""`python evaluate.py` and `unfold-evaluate`."""

from dataclasses import asdict

from omegaconf import DictConfig

from unfold.cli.overrides import launch, problem_changes, resolved, typed_keys
from unfold.evaluation.run import problem_of, run
from unfold.network.checkpoint import load, newest_run
from unfold.problems.problem import Problem
from unfold.settings.config import EvaluateConfig


def main() -> None:
    launch("evaluate", EvaluateConfig, task)


def task(composed: DictConfig) -> None:
    config = resolved(composed)
    if config.checkpoint is None and config.methods is None:
        config.checkpoint = str(newest_run())
        print(f"Evaluating the newest run, {config.checkpoint}")
    if config.checkpoint is None:
        run(config, Problem(config.problem, config.seed), None)
        return
    network = load(config.checkpoint)
    whole_problem = {"problem", "experiment"} & set(typed_keys())
    changes = asdict(config.problem) if whole_problem else problem_changes(config)
    run(config, problem_of(network, config.seed, **changes), network)
