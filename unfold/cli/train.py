"""`python train.py` and `unfold-train`."""

from dataclasses import asdict
from typing import Any

from omegaconf import DictConfig

from unfold.cli.overrides import launch, resolved, typed_keys
from unfold.settings.config import TrainConfig, merged
from unfold.training.resuming import stored_config
from unfold.training.run import run


def main() -> None:
    launch("train", TrainConfig, task)


def task(composed: DictConfig) -> None:
    config = resolved(composed)
    run(_continued(config) if config.resume else config)


def _continued(config: TrainConfig) -> TrainConfig:
    """The stopped run's settings under those typed now, so that `run` can name any difference."""
    keys, typed = typed_keys(), asdict(config)
    if "experiment" in keys:
        return config
    changes: dict[str, Any] = {}
    for key in keys:
        group, name, *_ = *key.split("."), "name"  # `model=vampire` stands for `model.name=vampire`
        if isinstance(typed[group], dict):
            changes.setdefault(group, {})[name] = typed[group][name]
        else:
            changes[group] = typed[group]
    return merged(TrainConfig, stored_config(str(config.resume)), changes)
