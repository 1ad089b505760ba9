"""A report from its settings to its folder."""

import itertools
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
import yaml
from tqdm import tqdm

from unfold.errors import require, require_choice
from unfold.evaluation.contenders import CHECKPOINT, Contender, Trained
from unfold.evaluation.entries import Entry, default_methods, entries_of
from unfold.evaluation.figures import draw_report
from unfold.evaluation.metrics import check_metrics
from unfold.evaluation.monte_carlo import simulate
from unfold.evaluation.report import Point, Report, extend_report, terminal_table
from unfold.evaluation.suitability import as_trained, obstacle, problem_asked_for, require_testable
from unfold.evaluation.yardsticks import FittedLmmse, Oracle, state_evolution
from unfold.files.writing import new_folder, require_unused
from unfold.machine.arithmetic import plain_arithmetic
from unfold.machine.devices import pick_device
from unfold.network.checkpoint import CONFIG_FILE, load
from unfold.network.locations import without_folders
from unfold.network.network import Network
from unfold.problems import seeds
from unfold.problems.problem import Problem
from unfold.problems.source import Source
from unfold.settings.config import EvaluateConfig
from unfold.settings.resolving import resolve
from unfold.training.run import require_trainable

VALIDATION_SIZE = 500  # vectors on which each classical solver's stopping point is chosen
TRAINED_ANEW = "Each model is trained anew at each point of the sweep."
KEPT = "The checkpoint keeps its weights at every point of the sweep."
ALSO_KEPT = " So does each model, trained once like it, unless a point changes a matrix that it has learned."


def evaluate(
    checkpoint: Network | str | Path | None = None,
    problem: Source | str | None = None,
    methods: list[Any] | str | None = None,
    *,
    out: str | Path | None = None,
    quiet: bool = False,
    **settings: Any,
) -> Report:
    """Compare a network, classical solvers and bounds on the same fresh vectors, and write a report's folder.

    `problem` is by default the network's own. Each of `methods` is a name, or a mapping with a `method` (a name or
    your own layer) or a `model` to train, a `label` and options. `settings` are those of evaluate.py, such as `trials`
    or `experiment`.
    """
    require(isinstance(problem, str | Source | None), "problem must be a name or a Problem")
    said = settings | {"out": out} | ({"problem": {"name": problem}} if isinstance(problem, str) else {})
    config = resolve(EvaluateConfig, said)
    if methods is not None:  # they may hold layers and priors, which OmegaConf cannot
        config.methods = [methods] if isinstance(methods, str) else methods
    network = checkpoint if checkpoint is None or isinstance(checkpoint, Network) else load(checkpoint)
    if problem is None or isinstance(problem, str):
        problem = problem_asked_for(config, said, network)
    return run(config, problem, network, quiet)


@torch.inference_mode(False)
@plain_arithmetic()
def run(config: EvaluateConfig, problem: Source, network: Network | None, quiet: bool = False) -> Report:
    config.check()
    require_unused(config.out)
    device = pick_device(config.device)
    require(network is not None or config.methods, "there is nothing to evaluate: give a checkpoint or methods")
    methods = default_methods(network, problem) if network and config.methods is None else config.methods
    entries, grid = entries_of(methods or []), _grid(config, problem, network)
    for entry in entries:  # bad input is refused before the folder is made
        if entry.is_model:
            require_trainable(entry.kind, grid[0][1], device, entry.options)
        else:
            entry.untrained(config, grid[0][1], device)

    folder = new_folder(config.out, "reports", problem.config.name)
    settings = without_folders(asdict(replace(config, problem=problem.config, methods=[e.label for e in entries])))
    (folder / CONFIG_FILE).write_text(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True), encoding="utf-8")
    swept, models = set(grid[0][0]), [entry for entry in entries if entry.is_model]
    rivals = {}
    if swept and network and models and isinstance(problem, Problem):  # like the checkpoint, they are trained once
        home = as_trained(problem, network, swept)
        rivals = {entry.label: entry.trained(home, device, folder / "networks") for entry in models}
    if swept and (network or models) and not quiet:
        print(KEPT + ALSO_KEPT * bool(rivals) if network else TRAINED_ANEW)

    def contender(entry: Entry, problem: Source, where: dict[str, float]) -> Contender:
        if not entry.is_model:
            return entry.untrained(config, problem, device)
        if (rival := rivals.get(entry.label)) is None or obstacle(rival, problem):
            place = (f"{key}-{value:g}" for key, value in where.items())
            rival = entry.trained(problem, device, folder.joinpath("networks", *place))
        return Trained(entry.label, rival, problem)

    points, report = [], Report(folder, [], [], [])
    with tqdm(total=config.trials * len(grid), unit="trial", disable=quiet or None, leave=False) as bar:
        for where, each in grid:
            contenders = [contender(entry, each, where) for entry in entries]
            if network is not None:
                contenders.insert(0, Trained(CHECKPOINT, network.on(device), each))
            points.append(_measure(config, each, contenders, where, device, bar))
            extend_report(report, points[-1], config.target_db)
            if not quiet and len(grid) <= 16:
                bar.write(terminal_table(points[-1], config.target_db) + "\n")
    draw_report(points, config.plot, folder)
    if not quiet:
        print(f"Report: {folder}")
    return report


def _grid(config: EvaluateConfig, problem: Source, network: Network | None) -> list[tuple[dict[str, float], Source]]:
    """Each point of the sweep with its problem, checked. Without a sweep, there is one that changes nothing."""
    check_metrics(problem.config.metrics, problem)
    require(config.errors is None or "ser" in problem.config.metrics, "errors= counts symbol errors, so it needs ser")
    swept = {key: values for key, values in asdict(config.sweep).items() if values}
    require(len(swept) <= 2, "at most two settings can be swept")
    require(not swept or isinstance(problem, Problem), "the mixture has no settings to sweep")
    points = [dict(zip(swept, values)) for values in itertools.product(*swept.values())]
    problems = [problem.changed(**point) if isinstance(problem, Problem) and point else problem for point in points]
    for each in problems:
        _bounds(config, each)
        if network is not None:
            require_testable(network, each)
    return list(zip(points, problems))


def _measure(
    config: EvaluateConfig, problem: Source, contenders: list[Contender], where: dict, device: torch.device, bar: tqdm
) -> Point:
    bounds = _bounds(config, problem)
    if not problem.sparse and problem.A is not None:
        contenders.append(FittedLmmse(problem, device))
    if "oracle" in bounds:
        contenders.append(Oracle(problem.facts.prior))
    reference = int(contenders[0].label == CHECKPOINT and len(contenders) > 1)

    # The validation pass also warms up whatever is computed or compiled once, so that it is not timed.
    validation = simulate(problem, contenders, seeds.VALIDATION, min(config.trials, VALIDATION_SIZE), device)
    records = simulate(problem, contenders, seeds.TEST, config.trials, device, reference, config.errors, bar)
    for record, validated in zip(records, validation):
        if record.contender.may_stop_early:
            record.stop = validated.best()
    if problem.facts.test_examples:  # the other examples show how badly one can fail; they only widen the interval
        training = simulate(problem, contenders, seeds.CALIBRATION, min(config.trials, VALIDATION_SIZE), device)
        for splits in zip(records, validation, training):
            errors = [record.ratios["nmse_db"] for record in splits]
            errors[0].worst = torch.stack([tally.worst_cluster() for tally in errors]).amax(0)
    length = min(max(contender.iterations[-1] for contender in contenders), 40)
    evolution = state_evolution(problem, length) if "state_evolution" in bounds else []
    return Point(where, records, records[reference], evolution)


def _bounds(config: EvaluateConfig, problem: Source) -> list[str]:
    """The bounds asked for, or by default those that hold for this problem."""
    facts = problem.facts
    possible = ["oracle"] if problem.sparse and isinstance(problem, Problem) else []
    plain = facts.snapshots == 1 and problem.dictionary is None and problem.config.power_profile == 1
    if possible and plain and problem.true_A is not None and problem.config.matrix != "steering":
        possible.append("state_evolution")
    if config.bounds is None:
        return possible if all(facts.prior.variances) else []
    for bound in config.bounds:
        require_choice("bound", bound, ("oracle", "state_evolution"))
        require(bound in possible, f"{bound} is not defined for this problem")
    return config.bounds
