"""How a run ended: a short table, and a figure in TensorBoard, both beside the classical solver."""

import sys
from pathlib import Path

from tabulate import tabulate
from torch.utils.tensorboard import SummaryWriter

from unfold.files.plots import curves_figure
from unfold.methods import solver, told
from unfold.models import baselines
from unfold.network.network import Network
from unfold.problems.source import Batch
from unfold.training.stages import Progress, decibels, validation_errors


def summarise(
    network: Network,
    validation: list[Batch],
    trained_db: list[float],
    progress: Progress,
    folder: Path | None,
    quiet: bool,
) -> None:
    classical, facts = baselines(network.config["model"])[0], network.facts
    layer = solver(classical, facts.is_complex, **told(classical, facts.prior))
    repeated = Network([layer], facts, {"layers": network.depth, "model": {"tied": True}}).to(network.device)
    curves = {
        "trained": trained_db,
        "untrained": progress.untrained_db,
        classical: decibels(validation_errors(repeated, validation, network.depth)),
    }
    if folder is not None:
        with SummaryWriter(str(folder)) as writer:
            writer.add_figure("nmse_db by layer", curves_figure(curves), progress.total_steps)
    if not quiet:
        rows = zip(range(1, network.depth + 1), *curves.values())
        print(f"Validation NMSE in dB\n{tabulate(rows, ['layer', *curves], floatfmt='.2f')}")
    if not trained_db[-1] <= progress.untrained_db[-1] + 0.01:
        ends = f"{trained_db[-1]:.2f} dB against {progress.untrained_db[-1]:.2f} dB"
        print(f"Warning: the network ended worse than its untrained start, {ends}.", file=sys.stderr)
