"""A report from its settings to its folder."""

import itertools
import re
from dataclasses import asdict, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import yaml
from tqdm import tqdm

from unfold.checkpoint import CONFIG_FILE, load
from unfold.config import EvaluateConfig, ProblemConfig, merged, problem_config
from unfold.dictionary import same_dictionary
from unfold.errors import require, require_choice
from unfold.evaluation.bounds import Oracle, state_evolution
from unfold.evaluation.contenders import Contender, Layers, Recover, untrained
from unfold.evaluation.figures import draw_report
from unfold.evaluation.fitted import FittedLmmse
from unfold.evaluation.metrics import check_metrics
from unfold.evaluation.monte_carlo import simulate
from unfold.evaluation.report import Point, Report, extend_report, terminal_table
from unfold.inputs import pick_device
from unfold.locations import require_found
from unfold.machine import plain_arithmetic
from unfold.methods import METHODS
from unfold.models import MODELS, baselines
from unfold.network import Network
from unfold.problems import seeds
from unfold.problems.given import OWN_PRIOR
from unfold.problems.mixture import build_problem
from unfold.problems.problem import Matrices, Problem
from unfold.problems.source import Source
from unfold.storage import new_folder, require_unused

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
    your own layer) or a `model` to train, a `label` and options. `settings` are those of evaluate.py, such as `trials`.
    """
    config = merged(EvaluateConfig, settings)
    config.methods, config.out = [methods] if isinstance(methods, str) else methods, None if out is None else str(out)
    network = checkpoint if checkpoint is None or isinstance(checkpoint, Network) else load(checkpoint)
    if problem is None or isinstance(problem, str):
        named = problem_config(problem or "bernoulli_gaussian")
        if network is None:
            problem = build_problem(named, config.seed)
        else:
            problem = problem_of(network, config.seed, **(asdict(named) if problem else {}))
    return run(config, problem, network, quiet)


def problem_of(network: Network, seed: int, **changes: Any) -> Source:
    """The problem that a network was trained on, with its stored matrices unless `changes` ask for others."""
    old = ProblemConfig(**network.config["problem"])
    new = old.changed(**changes)
    require_found(new, ["signal_file"])  # the checkpoint holds the matrix and the dictionary
    own: dict[str, Any] = {"earlier": Matrices(old, network.true_A, network.A)}
    if new.signal == OWN_PRIOR:
        require(new.activity == old.activity, "the activity is part of your own prior")
        own["prior"] = network.setting.prior
    if network.dictionary and old.dictionary is new.dictionary is None and old.dictionary_file == new.dictionary_file:
        own["D"] = network.dictionary.factors[0]
    problem = build_problem(new, seed, **own)
    if old.signal_file is not None and old.signal_file == new.signal_file:
        unchanged = problem.setting.fingerprint == network.setting.fingerprint
        require(unchanged, f"{old.signal_file} has changed since training, so its test examples may not be new")
    return problem


@torch.inference_mode(False)
@plain_arithmetic()
def run(config: EvaluateConfig, problem: Source, network: Network | None, quiet: bool = False) -> Report:
    config.check()
    require_unused(config.out)
    device = pick_device(config.device)
    require(network is not None or config.methods, "there is nothing to evaluate: give a checkpoint or methods")
    check_metrics(problem.config.metrics, problem)
    require(config.errors is None or "ser" in problem.config.metrics, "errors= counts symbol errors, so it needs ser")
    entries = _entries(config.methods if config.methods is not None else list(baselines(network.config["model"])))  # type: ignore[union-attr]
    swept = {key: values for key, values in asdict(config.sweep).items() if values}
    require(len(swept) <= 2, "at most two settings can be swept")
    require(not swept or isinstance(problem, Problem), "the mixture has no settings to sweep")
    grid = [dict(zip(swept, values)) for values in itertools.product(*swept.values())]
    problems = [problem.changed(**point) if isinstance(problem, Problem) and point else problem for point in grid]
    for each in problems:  # bad input is refused before the folder is made
        _bounds(config, each)
        if network is not None:
            _require_fit(network, each)
    for entry in entries:
        if "method" in entry:
            _contender(entry, config, problems[0], device, Path())
        else:
            options = {key: value for key, value in entry.items() if key not in ("model", "label")}
            _training().require_trainable(entry["model"], problems[0], device, options)

    folder = new_folder(config.out, "reports", problem.config.name)
    settings = asdict(replace(config, problem=problem.config, methods=[entry["label"] for entry in entries]))
    (folder / CONFIG_FILE).write_text(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True), encoding="utf-8")
    points, report = [], Report(folder, [], [], [])
    with tqdm(total=config.trials * len(grid), unit="trial", disable=quiet or None, leave=False) as bar:
        for where, each in zip(grid, problems):
            networks = folder.joinpath("networks", *(f"{key}-{value:g}" for key, value in where.items()))
            contenders = [_contender(entry, config, each, device, networks) for entry in entries]
            if network is not None:
                contenders.insert(0, Layers("checkpoint", network.on(device), network.depth))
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
        contenders.append(Oracle(problem.setting.prior))
    reference = int(contenders[0].label == "checkpoint" and len(contenders) > 1)

    # The validation pass also warms up whatever is computed or compiled once, so that it is not timed.
    validation = simulate(problem, contenders, seeds.VALIDATION, min(config.trials, VALIDATION_SIZE), device)
    records = simulate(problem, contenders, seeds.TEST, config.trials, device, reference, config.errors, bar)
    for record, validated in zip(records, validation):
        if record.contender.may_stop_early:
            record.stop = validated.best()
    length = min(max(contender.iterations[-1] for contender in contenders), 40)
    evolution = state_evolution(problem, length) if "state_evolution" in bounds else []
    return Point(where, records, records[reference], evolution)


def _bounds(config: EvaluateConfig, problem: Source) -> list[str]:
    """The bounds asked for, or by default those that hold for this problem."""
    setting = problem.setting
    possible = ["oracle"] if problem.sparse and isinstance(problem, Problem) else []
    plain = setting.snapshots == 1 and problem.dictionary is None and problem.config.power_profile == 1
    if possible and plain and problem.true_A is not None and problem.config.matrix != "steering":
        possible.append("state_evolution")
    if config.bounds is None:
        return possible if all(setting.prior.variances) else []
    for bound in config.bounds:
        require_choice("bound", bound, ("oracle", "state_evolution"))
        require(bound in possible, f"{bound} is not defined for this problem")
    return config.bounds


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
            require_choice("method", kind, [*METHODS, "recover", "pretrained"])
        elif isinstance(kind, str):
            require_choice("model", kind, MODELS)
        label = entry.setdefault(
            "label", kind if isinstance(kind, str) else getattr(kind, "__name__", type(kind).__name__)
        )
        # Labels become folder names, spreadsheet cells and legend entries, and must be plain text in all three.
        plain = isinstance(label, str) and re.fullmatch(r"[^\W_][\w ,.+()=-]*", label)
        require(plain, f"the label {label!r} must start with a letter or digit, and hold only those and ' _,.+()=-'")
        entries.append(entry)
    labels = [entry["label"] for entry in entries] + ["checkpoint", "oracle", FittedLmmse.label]
    require(len(set(labels)) == len(labels), f"give each of methods a label of its own, not {', '.join(labels[:-3])}")
    return entries


def _contender(
    entry: dict[str, Any], config: EvaluateConfig, problem: Source, device: torch.device, folder: Path
) -> Contender:
    options = dict(entry)
    label, method, model = options.pop("label"), options.pop("method", None), options.pop("model", None)
    if model is not None:
        network = _training().train(model, problem, device=str(device), out=folder / label, quiet=True, **options)
        return Layers(label, network.to(device), network.depth)
    if method == "recover":
        require(not options, f"recover takes no options here, but got {', '.join(options)}")
        return Recover(label)
    options = {"iterations": config.iterations, "every": config.every} | options
    contender = untrained(method, problem.setting, problem.sparse, label=label, **options)
    contender.network.to(device)
    return contender


def _training() -> ModuleType:
    from unfold.training import run  # training shows its result with this package's figures

    return run


def _require_fit(network: Network, problem: Source) -> None:
    old, new = network.setting, problem.setting
    require(old.is_complex or not new.is_complex, "the network was trained on real data, but this problem is complex")
    if network.bound_to_matrix:
        assert network.true_A is not None
        same = problem.true_A is not None and torch.equal(problem.true_A, network.true_A) and old.N == new.N
        require(same, "the network's A_t and B_t belong to its own matrix, which these problem settings change")
        factors = (each.dictionary and each.dictionary.factors for each in (network, problem))
        require(same_dictionary(*factors), "the network's A_t and B_t belong to its own dictionary")
    seen = old.fingerprint == new.fingerprint and new.test_examples > old.test_examples
    require(not seen, f"only the last {old.test_examples} examples were held out for testing, not {new.test_examples}")
    require(
        not network.bound_to_grid or old.grid == new.grid,
        f"the network's M-step is for a {old.grid} grid, not {new.grid}",
    )
