"""How a run ends: its model, a short table, and a figure in TensorBoard, both beside the classical solver."""

import math
import sys
from pathlib import Path

from tabulate import tabulate
from torch.utils.tensorboard import SummaryWriter

from unfold.errors import require
from unfold.files.plots import curves_figure
from unfold.methods import solver, told
from unfold.models import baselines
from unfold.network import checkpoint
from unfold.network.network import Network
from unfold.problems.source import Batch
from unfold.training.stages import Progress, decibels, validation_errors


def conclude(network: Network, validation: list[Batch], progress: Progress, folder: Path, quiet: bool) -> None:
    """The folder of a run that had already finished stays as it is."""
    classical, facts, depth = baselines(network.config["model"])[0], network.facts, network.depth
    trained, untrained = decibels(validation_errors(network, validation, depth)), progress.untrained_db
    diverged = f"the network diverges on this problem, so no model was saved in {folder}"
    require(trained[-1] < math.inf, f"{diverged}: try fewer layers, another model or a lower training.lr")
    if new := not (path := folder / checkpoint.MODEL_FILE).exists():
        checkpoint.save(network, path)

    layer = solver(classical, facts.is_complex, **told(classical, facts.prior))
    tied = Network([layer], facts, {"layers": depth, "model": {"tied": True}}).to(network.device)
    curves = {"trained": trained, "untrained": untrained}
    curves[classical] = decibels(validation_errors(tied, validation, depth))
    if new:
        _draw(curves, folder, progress.total_steps)
    if not quiet:
        table = tabulate(zip(range(1, depth + 1), *curves.values()), ["layer", *curves], floatfmt=".2f")
        print(f"Validation NMSE in dB\n{table}\nCheckpoint: {path}")
    if not trained[-1] <= untrained[-1] + 0.01:
        ends = f"{trained[-1]:.2f} dB against {untrained[-1]:.2f} dB"
        print(f"Warning: the network ended worse than its untrained start, {ends}.", file=sys.stderr)


def _draw(curves: dict[str, list[float]], folder: Path, step: int) -> None:
    with SummaryWriter(str(folder)) as writer:
        writer.add_figure("nmse_db by layer", curves_figure(curves), step)
