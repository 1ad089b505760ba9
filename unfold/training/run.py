"""A training run from its settings to its folder."""

import os
import shlex
import sys
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
import yaml

from unfold import checkpoint
from unfold.config import TrainConfig, TrainingConfig, completed, differences, merged, preset, problem_config
from unfold.dictionary import same_dictionary
from unfold.errors import InputError, require
from unfold.inputs import chunk_size, pick_device
from unfold.layers.base import Layer
from unfold.layers.m_step import Profile
from unfold.layers.slots import steadied_gradients
from unfold.limits import require_memory
from unfold.machine import plain_arithmetic
from unfold.models import CUSTOM, Setting, build_layers
from unfold.network import Network
from unfold.priors import Prior
from unfold.problems import seeds
from unfold.problems.mixture import build_problem
from unfold.problems.problem import Matrices
from unfold.problems.source import Source
from unfold.storage import atomic_write, new_folder, require_unused
from unfold.training.stages import Progress, decibels, validation_errors
from unfold.training.summary import summarise

Model = str | Callable[[], Layer]

MAY_CHANGE_ON_RESUME = ("device", "out", "resume", "training.devices", "training.cuda_graph", "training.compile")


def train(
    model: Model = "lamp_sbl",
    problem: str | Source = "bernoulli_gaussian",
    *,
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
    `unfold.Problem`. `options` are the model's (`tied=True`) and the training's (`steps=200`). To `resume` a run,
    repeat its call with `resume=` in place of `out=`.
    """
    config, custom = _configured(model, options if layers is None else options | {"layers": layers})
    config.device, config.out, config.resume = device, out and str(out), resume and str(resume)  # type: ignore[assignment]
    if isinstance(problem, str):
        config.problem, config.seed = problem_config(problem), merged(TrainConfig, {"seed": seed or 0}).seed
        return run(config, None, custom, quiet)
    require(seed in (None, problem.seed), "a Problem carries its own seed: give it there")
    config.problem, config.seed = problem.config, problem.seed
    return run(config, problem, custom, quiet)


def require_trainable(model: Model, problem: Source, device: torch.device, options: dict[str, Any]) -> None:
    """Refuse now what `train` would refuse later."""
    config, custom = _configured(model, dict(options))
    config.check()
    _require_room(config, problem.setting, custom, device)


def _configured(model: Model, options: dict[str, Any]) -> tuple[TrainConfig, Callable[[], Layer] | None]:
    """The model's preset under `options`, and the maker of its layers if that is the user's."""
    if isinstance(model, str):
        recipe, custom = preset("model", model), None
    else:
        require(callable(model) and not isinstance(model, Layer), "model must be a name, or make one of your layers")
        name = getattr(model, "__qualname__", type(model).__name__)
        recipe, custom = {"model": {"name": CUSTOM, "tied": False, "layer": name}}, model
    depth = {"layers": options.pop("layers")} if "layers" in options else {}
    training = {key: options.pop(key) for key in list(options) if key in vars(TrainingConfig())}
    for key in options:
        require(key in recipe["model"], f"{key} is neither a training setting nor an option of this model")
    return merged(TrainConfig, recipe, {"model": options, "training": training}, depth), custom


def stored_config(folder: str | Path) -> TrainConfig:
    path = Path(folder).expanduser() / checkpoint.CONFIG_FILE
    require(path.is_file(), f"there is no run to resume in {folder}")
    return merged(TrainConfig, completed(yaml.safe_load(path.read_text(encoding="utf-8"))))


@torch.inference_mode(False)
@plain_arithmetic()
def run(
    config: TrainConfig, problem: Source | None = None, custom: Callable[[], Layer] | None = None, quiet: bool = False
) -> Network:
    """Check everything first; then make the folder, or take up the one to resume, and train."""
    config.check()
    rank = int(os.environ.get("LOCAL_RANK", 0)) if config.training.devices > 1 else 0  # DDP starts the program again
    device = pick_device(config.device)
    if device.type == "cuda" and config.training.devices > 1:
        pick_device(f"cuda:{config.training.devices - 1}")
        device = pick_device(f"cuda:{rank}")
    settings = asdict(replace(config, out=None, resume=None))
    state = _state_to_resume(config, settings)
    if rank == 0 and config.resume is None:
        require_unused(config.out)

    sizes = config.problem
    if problem is None and not (sizes.shape or sizes.matrix_file or sizes.signal_file or sizes.dictionary_file):
        _require_room(config, Setting.plain(sizes.m, sizes.n, not sizes.redraw), custom, device)  # before drawing A
    earlier = Matrices(config.problem, state.get("true_matrix"), state.get("matrix"))
    problem = problem or build_problem(config.problem, config.seed, earlier=earlier)
    if state:
        _require_same_data(state, problem)
    network = _build_network(config, settings, problem, custom, device)
    setting, layer = problem.setting, network.layer(0)
    cost = 8 * setting.snapshots * (layer.workspace(setting.M, setting.N) + 2 * config.layers * setting.N)
    size = chunk_size(cost, device, "one validation vector")
    require_memory(16 * config.training.validation_size * setting.snapshots * setting.N, "the validation set", device)
    validation = list(problem.batches(seeds.VALIDATION, config.training.validation_size, size, device))
    if state:
        checkpoint.restore(network, state)
        progress = Progress(**state["progress"])
    else:
        progress = Progress(decibels(validation_errors(network, validation, network.depth)))

    folder = Path(config.resume or "").expanduser()
    if config.resume is None and rank == 0:
        folder = new_folder(config.out, "checkpoints", config.model["name"])
        with atomic_write(folder / checkpoint.CONFIG_FILE) as file:
            file.write(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True).encode())
    finished = (folder / checkpoint.MODEL_FILE).exists()
    try:
        from unfold.training.loop import Stagewise, fit  # Lightning takes seconds to import; bad input should not wait

        with steadied_gradients(network):
            fit(Stagewise(network, problem, config.training, progress, validation, folder, quiet), device)
        network.to(device).eval().requires_grad_(False)
        if rank == 0:
            if not finished:
                checkpoint.save(network, folder / checkpoint.MODEL_FILE)
            summarise(network, validation, progress, None if finished else folder, quiet)
    except (SystemExit, KeyboardInterrupt, OSError):
        if rank == 0:
            print(f"\nStopped. To go on, run again with {shlex.quote(f'resume={folder}')}", file=sys.stderr)
        raise
    if rank == 0 and not quiet:
        print(f"Checkpoint: {folder / checkpoint.MODEL_FILE}")
    return network.cpu()


def _state_to_resume(config: TrainConfig, settings: dict[str, Any]) -> dict[str, Any]:
    """The stopped run's state; empty for a new run, or one that was stopped before its first round ended."""
    if config.resume is None:
        return {}
    folder = Path(config.resume).expanduser()
    same_folder = config.out is None or Path(config.out).expanduser().resolve() == folder.resolve()
    require(same_folder, "a resumed run stays in its own folder: leave out= away")
    path = folder / checkpoint.STATE_FILE
    state = checkpoint.read(path) if path.exists() else {}
    require(state or not (folder / checkpoint.MODEL_FILE).exists(), f"the run in {folder} has already finished")
    before = state["config"] if state else asdict(stored_config(folder))
    changes = [line for line in differences(before, settings) if line.split()[0] not in MAY_CHANGE_ON_RESUME]
    if changes:
        raise InputError(f"cannot resume {folder} with other settings: {'; '.join(changes[:4])}")
    return state


def _require_same_data(state: dict[str, Any], problem: Source) -> None:
    """What the settings cannot tell: arrays and priors given in Python, and the contents of files."""
    before, now = state["setting"], problem.setting
    same = {
        "the example signals have": before["fingerprint"] == now.fingerprint,
        "the matrix has": problem.true_A is None or torch.equal(problem.true_A, state["true_matrix"]),
        "the dictionary has": same_dictionary(state["dictionary"], problem.dictionary and problem.dictionary.factors),
        "the prior has": not problem.sparse or Prior(**before["prior"]) == now.prior,
    }
    for what, unchanged in same.items():
        require(unchanged, f"cannot resume: {what} changed since the run began")


def _require_room(
    config: TrainConfig, setting: Setting, custom: Callable[[], Layer] | None, device: torch.device
) -> None:
    """Refuse a run whose weights, optimiser state and activations cannot fit, without allocating any of them."""
    with torch.device("meta"):
        sketch = build_layers(config.model, 1, setting, custom)[0]
    weights = sum(p.numel() for p in sketch.parameters() if p.requires_grad)
    require(weights, f"model {config.model['name']} has nothing to learn on this problem")
    copies = 1 if config.model["tied"] or config.model.get("tied_matrices") else config.layers
    numbers = config.training.batch_size * setting.snapshots * sketch.workspace(setting.M, setting.N)
    activations = (config.layers + 1) * (numbers * (8 if setting.is_complex else 4) + 4 * weights)
    what = f"training {config.layers} layers of {setting.M}x{setting.N} on batches of {config.training.batch_size}"
    require_memory(4 * 7 * copies * weights + activations + 10**5 * config.layers, what, device)


def _build_network(
    config: TrainConfig,
    settings: dict[str, Any],
    problem: Source,
    custom: Callable[[], Layer] | None,
    device: torch.device,
) -> Network:
    """The untrained network, on its device."""
    setting = problem.setting
    _require_room(config, setting, custom, device)
    layers = build_layers(config.model, config.layers, setting, custom)
    network = Network(layers, setting, settings, problem.A, problem.true_A, problem.dictionary)
    if profiles := [module for module in network.modules() if isinstance(module, Profile)]:
        mean_energy = problem.mean_energy()
        for profile in profiles:
            profile.fit(mean_energy)
    return network.to(device)
