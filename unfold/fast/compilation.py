"""Whether torch.compile can work here. It has no fallback of its own."""

import importlib.util
import os
import shutil
import warnings

import torch


def can_compile(device: torch.device) -> bool:
    """Inductor needs a C++ compiler for the CPU; for a GPU, Triton and a C compiler."""
    if device.type == "cuda":
        warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")  # it is left off on purpose
        return bool(importlib.util.find_spec("triton") and shutil.which(os.environ.get("CC", "gcc")))
    return bool(shutil.which(os.environ.get("CXX", "g++")))
