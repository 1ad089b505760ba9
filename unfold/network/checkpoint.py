"""The stored format: tensors and plain containers only, so that loading never runs code."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from unfold.errors import InputError, require
from unfold.files.writing import atomic_write
from unfold.layers.base import Layer
from unfold.layers.slots import LearnedGains
from unfold.machine.arithmetic import plain_arithmetic
from unfold.models import Facts, build_layers
from unfold.network.locations import located, without_folders
from unfold.network.network import Network
from unfold.network.upgrades import VERSION, upgraded
from unfold.operators.structured import Kronecker
from unfold.priors import Prior
from unfold.settings.config import CUSTOM, completed

FORMAT = "unfold"
MODEL_FILE, STATE_FILE, CONFIG_FILE = "model.ckpt", "state.ckpt", "config.yaml"


def save(network: Network, path: Path, **extra: Any) -> None:
    facts = network.facts
    stored = {
        "format": FORMAT,
        "version": VERSION,
        "config": without_folders(network.config),
        "setting": facts._asdict() | {"prior": asdict(facts.prior)},
        "matrix": network.A,
        "true_matrix": network.true_A,
        "dictionary": network.dictionary and list(network.dictionary.factors),
        "weights": network.state_dict(),
        "gains": {name: slot.starts for name, slot in network.named_modules() if isinstance(slot, LearnedGains)},
        **extra,
    }
    buffer = io.BytesIO()  # torch's own writer would hide a full disk behind an error about stream positions
    torch.save(stored, buffer)
    with atomic_write(path) as file:
        file.write(buffer.getbuffer())


def read(path: str | Path) -> dict[str, Any]:
    """The contents of a checkpoint file, or of a run's folder, on the CPU and in the newest format."""
    path = Path(path).expanduser()
    if path.is_dir():
        folder, path = path, path / MODEL_FILE
        unfinished = (folder / CONFIG_FILE).exists() and not path.exists()
        require(not unfinished, f"the run in {folder} has not finished: continue it with resume={folder}")
    require(path.is_file(), f"no checkpoint at {path}")
    with path.open("rb") as file:
        try:
            stored = torch.load(file, map_location="cpu", weights_only=True)
        except Exception:  # damaged or foreign bytes fail in many ways, none of them worth a user's reading
            raise InputError(f"{path} is cut off, damaged or not an unfold checkpoint") from None
    require(isinstance(stored, dict) and stored.get("format") == FORMAT, f"{path} is not an unfold checkpoint")
    version = stored.get("version")
    known = version in range(1, VERSION + 1)
    require(known, f"{path} has format version {version}, but this unfold reads up to {VERSION}: upgrade unfold")
    with _blamed_on(path):
        stored = upgraded(stored)
        return stored | {"config": located(completed(stored["config"]), path.parent)}


@torch.inference_mode(False)
@plain_arithmetic()
def load(path: str | Path, layer: Callable[[], Layer] | None = None) -> Network:
    """A trained network from a run's folder or a .ckpt file, on the CPU and with its weights frozen.

    A network of your own layers needs the `layer` that was given to `unfold.train` as its model.
    """
    stored = read(path)
    with _blamed_on(path):
        config, factors = stored["config"], stored["dictionary"]
        custom = config["model"]["name"] == CUSTOM
        if custom and layer is None:
            name = config["model"].get("layer")
            raise InputError(f"{path} holds your own layer, so only Python can open it: unfold.load(..., layer={name})")
        facts = Facts(**stored["setting"] | {"prior": Prior(**stored["setting"]["prior"])})
        layers = build_layers(config["model"], config["layers"], facts, layer if custom else None)
        dictionary = factors and Kronecker(factors)
        network = Network(layers, facts, config, stored["matrix"], stored["true_matrix"], dictionary)
        restore(network, stored)
    return network.eval().requires_grad_(False)


def restore(network: Network, stored: dict[str, Any]) -> None:
    """Give a network that was just built the stored gains and weights."""
    slots, device = dict(network.named_modules()), network.device
    for name, starts in stored["gains"].items():
        slots[name].start_from(starts)
    network.to(device).load_state_dict(stored["weights"])


@contextmanager
def _blamed_on(path: str | Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{path} does not fit its own model: {' '.join(str(error).split())[:200]}") from None
