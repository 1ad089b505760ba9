"""A report from its settings to its folder."""

import itertools
import re
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
import yaml
from tqdm import tqdm

from unfold.errors import require, require_choice
from unfold.evaluation.bounds import Oracle, state_evolution
from unfold.evaluation.contenders import Contender, Layers, Recover, untrained
from unfold.evaluation.figures import draw_report
from unfold.evaluation.fitted import FittedLmmse
from unfold.evaluation.metrics import check_metrics
from unfold.evaluation.monte_carlo import simulate
from unfold.evaluation.report import Point, Report, extend_report, terminal_table
from unfold.evaluation.suitability import as_trained, obstacle, problem_asked_for, require_testable
from unfold.evaluation.verdicts import CHECKPOINT
from unfold.files.storage import new_folder, require_unused
from unfold.machine.arithmetic import plain_arithmetic
from unfold.machine.devices import pick_device
from unfold.methods import METHODS
from unfold.models import MODELS, baselines
from unfold.network.checkpoint import CONFIG_FILE, load
from unfold.network.locations import without_folders
from unfold.network.network import Network
from unfold.problems import seeds
from unfold.problems.problem import Problem
from unfold.problems.source import Source
from unfold.settings.config import EvaluateConfig
from unfold.settings.resolving import resolve
from unfold.training import run as training

VALIDATION_SIZE = 500  # vectors on which each classical solver's stopping point is chosen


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
    check_metrics(problem.config.metrics, problem)
    require(config.errors is None or "ser" in problem.config.metrics, "errors= counts symbol errors, so it needs ser")
    entries = _entries(config.methods if config.methods is not None else _baselines(network, problem))  # type: ignore[arg-type]
    swept = {key: values for key, values in asdict(config.sweep).items() if values}
    require(len(swept) <= 2, "at most two settings can be swept")
    require(not swept or isinstance(problem, Problem), "the mixture has no settings to sweep")
    grid = [dict(zip(swept, values)) for values in itertools.product(*swept.values())]
    problems = [problem.changed(**point) if isinstance(problem, Problem) and point else problem for point in grid]
    for each in problems:  # bad input is refused before the folder is made
        _bounds(config, each)
        if network is not None:
            require_testable(network, each)
    for entry in entries:
        if "method" in entry:
            _contender(entry, config, problems[0], device, Path())
        else:
            training.require_trainable(entry["model"], problems[0], device, _options(entry))

    folder = new_folder(config.out, "reports", problem.config.name)
    settings = without_folders(asdict(replace(config, problem=problem.config, methods=[e["label"] for e in entries])))
    (folder / CONFIG_FILE).write_text(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True), encoding="utf-8")
    points, report = [], Report(folder, [], [], [])
    rivals, models = {}, [entry for entry in entries if "model" in entry]
    if network is not None and swept and isinstance(problem, Problem):  # like the checkpoint, they are trained once
        home = as_trained(problem, network, set(swept)) if models else problem
        rivals = {entry["label"]: _trained(entry, home, device, folder / "networks") for entry in models}
    if swept and (network or models) and not quiet:
        print(_how_networks_are_swept(network is not None, bool(rivals)))
    with tqdm(total=config.trials * len(grid), unit="trial", disable=quiet or None, leave=False) as bar:
        for where, each in zip(grid, problems):
            networks = folder.joinpath("networks", *(f"{key}-{value:g}" for key, value in where.items()))
            contenders = [_contender(e, config, each, device, networks, rivals.get(e["label"])) for e in entries]
            if network is not None:
                contenders.insert(0, Layers(CHECKPOINT, network.on(device), network.depth))
            points.append(_measure(config, each, contenders, where, device, bar))
            extend_report(report, points[-1], config.target_db)
            if not quiet and len(grid) <= 16:
                bar.write(terminal_table(points[-1], config.target_db) + "\n")
    draw_report(points, config.plot, folder)
    if not quiet:
        print(f"Report: {folder}")
    return report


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


def _baselines(network: Network, problem: Source) -> list[Any]:
    """The model's own, and VAMP once more without the prior and the noise if the network is not told them."""
    methods: list[Any] = list(baselines(network.config["model"]))
    told = Layers(CHECKPOINT, network, network.depth).knowledge(problem).told
    if "vamp" in methods and problem.sparse and not {"prior", "noise"} <= set(told):
        methods.append({"method": "vamp", "prior": None, "label": "vamp_self_tuned"})
    return methods


def _how_networks_are_swept(has_checkpoint: bool, has_rivals: bool) -> str:
    if not has_checkpoint:
        return "Each model is trained anew at each point of the sweep."
    others = (
        " So does each model, trained once like it, unless a point changes a matrix that it has learned." * has_rivals
    )
    return f"The checkpoint keeps its weights at every point of the sweep.{others}"


def _entries(methods: list[Any]) -> list[dict[str, Any]]:
    """Each of `methods` as a mapping with a label."""
    entries = []
    for method in methods:
        entry = dict(method) if isinstance(method, dict) else {"method": method}
        require(
            ("method" in entry) != ("model" in entry), f"each of methods needs a method or a model, unlike {method}"
        )
        kind = entry.get("method", entry.get("model"))
        if isinstance(entry.get("method"), str):
            require(kind in METHODS or kind not in MODELS, f"{kind} must be trained: list it as {{model: {kind}}}")
            require_choice("method", kind, [*METHODS, *Recover.SOLVERS, "pretrained"])
        elif isinstance(kind, str):
            require_choice("model", kind, MODELS)
        label = entry.setdefault(
            "label", kind if isinstance(kind, str) else getattr(kind, "__name__", type(kind).__name__)
        )
        # Labels become folder names, spreadsheet cells and legend entries, and must be plain text in all three.
        plain = isinstance(label, str) and re.fullmatch(r"[^\W_][\w ,.+()=-]*", label)
        require(plain, f"the label {label!r} must start with a letter or digit, and hold only those and ' _,.+()=-'")
        entries.append(entry)
    labels = [entry["label"] for entry in entries] + [CHECKPOINT, "oracle", FittedLmmse.label]
    require(len(set(labels)) == len(labels), f"give each of methods a label of its own, not {', '.join(labels[:-3])}")
    return entries


def _contender(
    entry: dict[str, Any],
    config: EvaluateConfig,
    problem: Source,
    device: torch.device,
    folder: Path,
    network: Network | None = None,
) -> Contender:
    """A model is trained into `folder`, unless it has a `network` already that can serve the problem."""
    label, method, options = entry["label"], entry.get("method", ""), _options(entry)
    if "model" in entry:
        if network is None or obstacle(network, problem):
            network = _trained(entry, problem, device, folder)
        return Layers(label, network, network.depth)
    if isinstance(method, str) and method in Recover.SOLVERS:
        require(not options, f"{method} takes no options here, but got {', '.join(options)}")
        return Recover(label, method)
    options = {"iterations": config.iterations, "every": config.every} | options
    contender = untrained(method, problem.facts, problem.sparse, label=label, **options)
    contender.network.to(device)
    return contender


def _trained(entry: dict[str, Any], problem: Source, device: torch.device, folder: Path) -> Network:
    options, out = _options(entry), folder / entry["label"]
    return training.train(entry["model"], problem, device=str(device), out=out, quiet=True, **options).to(device)


def _options(entry: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in entry.items() if key not in ("method", "model", "label")}
