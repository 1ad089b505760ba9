"""A training run from its settings to its folder."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
import yaml

from unfold.errors import InputError, require, require_choice
from unfold.files.writing import atomic_write, new_folder, require_unused
from unfold.layers.base import Layer
from unfold.layers.slots import slots_of, steadied_gradients
from unfold.machine.arithmetic import plain_arithmetic
from unfold.machine.memory import chunk_size, require_memory
from unfold.models import Facts, build_layers
from unfold.network import checkpoint
from unfold.network.locations import remember, without_folders
from unfold.network.network import Network
from unfold.problems import seeds
from unfold.problems.problem import Matrices, Problem
from unfold.problems.source import Batch, Source
from unfold.settings.config import CUSTOM, ProblemConfig, TrainConfig, TrainingConfig, overlaid, presets
from unfold.settings.resolving import Settings, resolve
from unfold.training.loop import Stagewise
from unfold.training.ranks import Ranks
from unfold.training.resuming import hint, require_same_data, state_to_resume, stored_config
from unfold.training.stages import Progress, decibels, validation_errors
from unfold.training.summary import conclude

Model = str | Callable[[], Layer]


def train(
    model: Model | None = None,
    problem: str | Source | None = None,
    *,
    experiment: str | None = None,
    layers: int | None = None,
    seed: int | None = None,
    device: str = "auto",
    out: str | Path | None = None,
    resume: str | Path | None = None,
    quiet: bool = False,
    **options: Any,
) -> Network:
    """Train a network, write its run folder and return it, on the CPU.

    `model` is a name, or a function or class that makes one of your own layers. `problem` is a preset's name or an
    `unfold.Problem`. `options` are the model's (`tied=True`) and the training's (`steps=200`). What is left out is as
    in train.py: the `experiment`'s, that of the run to `resume`, or the default.
    """
    if not isinstance(problem, str | Source | None):
        raise InputError(f"problem must be a name or a Problem, not {type(problem).__name__}")
    given: Settings = {"experiment": experiment, "layers": layers, "seed": seed, "device": str(device), "out": out}
    given |= {"resume": resume, "problem": {"name": problem} if isinstance(problem, str) else None}
    config = configured(_said(model, options) | {key: value for key, value in given.items() if value is not None})
    own = problem if isinstance(problem, Source) else None
    if own is not None:
        require(seed in (None, own.seed), "a Problem carries its own seed: give it there")
        config.problem, config.seed = own.config, own.seed
    return run(config, own, model if callable(model) else None, quiet)


def require_trainable(model: Model, problem: Source, device: torch.device, options: dict[str, Any]) -> None:
    """Refuse now what `train` would refuse later."""
    config = configured(_said(model, options))
    config.check()
    _require_room(config, problem.facts, model if callable(model) else None, device)


def configured(said: Settings, composed: Settings | None = None) -> TrainConfig:
    """A stopped run's settings take the place of the presets, so that `run` can name any difference."""
    if said.get("resume") and not said.get("experiment"):
        return resolve(TrainConfig, {}, overlaid(asdict(stored_config(said["resume"])), said))
    return resolve(TrainConfig, said, composed)


def _said(model: Model | None, options: dict[str, Any]) -> Settings:
    """Python's flat keywords, sorted into the groups of the settings."""
    options = dict(options)
    said = {"layers": options.pop("layers")} if "layers" in options else {}
    said["training"] = {key: options.pop(key) for key in list(options) if key in vars(TrainingConfig())}
    if isinstance(model, str):
        require_choice("model", model, presets("model"))
        options = {"name": model} | options
    elif model is not None:
        require(not isinstance(model, Network), "train builds a new network: give a model's name, not a network")
        require(not isinstance(model, Layer), "train makes a layer for each depth: give its class, not an instance")
        require(callable(model), f"model must be a name or make one of your layers, unlike {type(model).__name__}")
        try:
            inspect.signature(model).bind()
        except TypeError as error:
            raise InputError(f"model must make a layer without arguments, but is {error}") from None
        for key in options:
            require(key == "tied", f"{key} is neither a training setting nor an option of this model")
        name = getattr(model, "__qualname__", type(model).__name__)
        options = {"name": CUSTOM, "tied": False, "layer": name} | options
    return said | {"model": options}


@torch.inference_mode(False)
@plain_arithmetic()
def run(
    config: TrainConfig, problem: Source | None = None, custom: Callable[[], Layer] | None = None, quiet: bool = False
) -> Network:
    """Check everything first; then make the folder, or take up the one to resume, and train."""
    config.check()
    ranks = Ranks(config.device, config.training.devices)
    device, first = ranks.device, ranks.rank == 0
    settings = asdict(replace(config, out=None, resume=None))
    state = state_to_resume(config, settings)
    if first and config.resume is None:
        require_unused(config.out)

    sizes = config.problem
    if problem is None and not (sizes.shape or sizes.matrix_file or sizes.signal_file or sizes.dictionary_file):
        plain = Facts.plain(sizes.m, sizes.n, not sizes.redraw)._replace(snapshots=sizes.snapshots)
        _require_room(config, plain, custom, device)  # before drawing anything
    earlier = None
    if state:
        earlier = Matrices(ProblemConfig(**state["config"]["problem"]), state["true_matrix"], state["matrix"])
    problem = problem or Problem(config.problem, config.seed, earlier=earlier)
    if state:
        require_same_data(state, problem)
    network = _build_network(config, settings, problem, custom, device)
    validation = _validation_set(problem, network, config.training.validation_size)
    untrained_db = decibels(validation_errors(network, validation, network.depth))
    progress = Progress(**state.get("progress", {}) | {"untrained_db": untrained_db})
    if state:
        checkpoint.restore(network, state)

    ranks.join((progress.total_steps, without_folders(settings) | {"device": None}))
    folder = _folder(config, settings) if first else Path()
    try:
        with steadied_gradients(network), torch.cuda.device(device if device.type == "cuda" else -1):
            Stagewise(network, problem, config.training, progress, validation, ranks, folder).fit(quiet)
        network.eval().requires_grad_(False)
        if first:
            conclude(network, validation, progress, folder, quiet)
    except (SystemExit, KeyboardInterrupt, OSError):
        ranks.kill_others()
        if first:
            print(f"\nStopped. To go on, run again with {hint(folder)}", file=sys.stderr)
        raise
    return network.cpu()


def _folder(config: TrainConfig, settings: dict[str, Any]) -> Path:
    if config.resume is None:
        folder = new_folder(config.out, "checkpoints", config.model["name"])
        with atomic_write(folder / checkpoint.CONFIG_FILE) as file:
            file.write(yaml.safe_dump(without_folders(settings), sort_keys=False, allow_unicode=True).encode())
    else:
        folder = Path(config.resume).expanduser()
    remember(settings, folder)
    return folder


def _validation_set(problem: Source, network: Network, count: int) -> list[Batch]:
    """Without the batches whose signals are all zero, which have no NMSE."""
    facts, device = problem.facts, network.device
    numbers = network.layer(0).workspace(facts.M, facts.N) + 2 * network.depth * facts.N
    size = chunk_size(8 * facts.snapshots * numbers, device, "one validation vector")
    require_memory(16 * count * facts.snapshots * facts.N, "the validation set", device)
    batches = [batch for batch in problem.batches(seeds.VALIDATION, count, size, device) if batch.signal.any()]
    require(batches, f"all {count} validation signals are zero: raise problem.activity or training.validation_size")
    return batches


def _require_room(config: TrainConfig, facts: Facts, custom: Callable[[], Layer] | None, device: torch.device) -> None:
    """Refuse a run whose weights, optimiser state and activations cannot fit, without allocating any of them."""
    with torch.device("meta"):
        sketch = build_layers(config.model, 1, facts, custom)[0]
    weights = sum(p.numel() for p in sketch.parameters() if p.requires_grad)
    require(weights, f"model {config.model['name']} has nothing to learn on this problem")
    copies = 1 if config.model["tied"] or config.model.get("tied_matrices") else config.layers
    numbers = config.training.batch_size * facts.snapshots * sketch.workspace(facts.M, facts.N)
    activations = (config.layers + 1) * (numbers * (8 if facts.is_complex else 4) + 4 * weights)
    what = f"training {config.layers} layers of {facts.M}x{facts.N} on batches of {config.training.batch_size}"
    what += f" with {facts.snapshots:,} snapshots" if facts.snapshots > 1 else ""
    each = 4 * (7 if device.type == "cuda" else 11)  # bytes for a weight; the host also holds a save in the making
    require_memory(each * copies * weights + activations + 10**5 * config.layers, what, device)


def _build_network(
    config: TrainConfig,
    settings: dict[str, Any],
    problem: Source,
    custom: Callable[[], Layer] | None,
    device: torch.device,
) -> Network:
    """The untrained network, on its device."""
    facts = problem.facts
    _require_room(config, facts, custom, device)
    layers = build_layers(config.model, config.layers, facts, custom)
    network = Network(layers, facts, settings, problem.A, problem.true_A, problem.dictionary)
    mean_energy = cache(problem.mean_energy)
    for slot in slots_of(network):
        slot.fit(mean_energy)
    return network.to(device)
