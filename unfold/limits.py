"""How much memory a job may take: requests that cannot fit are refused before anything is allocated."""

import sys
from pathlib import Path

import psutil

from unfold.errors import require

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def available_memory(device: str = "cpu") -> int:
    """Bytes that this process can still get, under a container's or `ulimit -v`'s cap too."""
    if device.startswith("cuda"):
        import torch

        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    limits = [psutil.virtual_memory().available]
    if sys.platform == "linux":
        process = psutil.Process()
        used = process.memory_info()
        if (cap := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            limits.append(cap - used.vms)
        if _CONTAINER_LIMIT.exists() and (text := _CONTAINER_LIMIT.read_text().strip()) != "max":
            limits.append(int(text) - used.rss)
    return min(limits)


def require_memory(needed: float, what: str, device: object = "cpu") -> None:
    """Refuse `what` if its `needed` bytes are not to be had on `device`."""
    if needed > 2**26:  # asking the system takes longer than a small job
        free = available_memory(str(device))
        require(
            needed <= free, f"{what} needs {needed / 1e9:,.1f} GB, but only {free / 1e9:,.1f} GB is free on {device}"
        )
