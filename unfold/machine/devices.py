"""Which devices can be used."""

import re

import torch

from unfold.errors import InputError, require


def require_served(device: torch.device, what: str) -> None:
    """Other devices, such as Apple's GPUs, lack the double precision that the solvers need."""
    if device.type not in ("cpu", "cuda"):
        raise InputError(f"{what} is on {device}, but only cpu and cuda work: move it with .cpu()")


def pick_device(name: str | torch.device) -> torch.device:
    """The device of that name. "auto" is a GPU if there is one that this build of torch can use."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() and _has_kernels(torch.cuda.current_device()) else "cpu"
    kind, _, index = str(name).partition(":")
    require(kind in ("cpu", "cuda") and (not index or index.isdigit()), f"unknown device {name!r}: use cpu or cuda")
    if kind == "cpu":
        return torch.device("cpu")
    require(int(index or 0) < torch.cuda.device_count(), f"device {name} is not available on this machine")
    card = int(index) if index else torch.cuda.current_device()
    require(
        _has_kernels(card), f"torch {torch.__version__} has no kernels for {name}: install another build, or use cpu"
    )
    return torch.device("cuda", card)


def _has_kernels(card: int) -> bool:
    """Machine code (sm) serves the later cards of its generation, and PTX (compute) all later ones."""
    major, minor = torch.cuda.get_device_capability(card)
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))  # none under ROCm
    older = [(kind, int(first)) for kind, first, second in builds if (int(first), int(second)) <= (major, minor)]
    return not builds or any(kind == "compute" or generation == major for kind, generation in older)
