"""Whether torch.compile can work here. It has no fallback of its own."""

import importlib.util
import os
import shutil

import torch


def can_compile(device: torch.device) -> bool:
    """Inductor needs a C++ compiler for the CPU; for a GPU, Triton and a C compiler."""
    if device.type == "cuda":
        return bool(importlib.util.find_spec("triton") and shutil.which(os.environ.get("CC", "gcc")))
    return bool(shutil.which(os.environ.get("CXX", "g++")))
