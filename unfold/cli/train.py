"""`python train.py` and `unfold-train`."""

from unfold.cli.overrides import launch
from unfold.settings.config import TrainConfig
from unfold.training.run import configured, run


def main() -> None:
    launch(TrainConfig, lambda said, composed: run(configured(said, composed)))
