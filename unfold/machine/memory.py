"""How much memory a job may take: requests that cannot fit are refused before anything is allocated."""

import math
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
import torch

from unfold.errors import require

SMALL_JOB = 2**26  # bytes; asking the system what is free takes longer than such a job
_MEMBERSHIPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def available_memory(device: str = "cpu") -> int:
    """Bytes that this process can still get, under the cap of a container, a cluster's job or `ulimit -v` too."""
    if device.startswith("cuda"):
        cuda = torch.cuda
        return cuda.mem_get_info(device)[0] + cuda.memory_reserved(device) - cuda.memory_allocated(device)
    limits = [psutil.virtual_memory().available]
    if sys.platform == "linux":
        process = psutil.Process()
        used = process.memory_info()
        if (cap := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            limits.append(cap - used.vms)
        limits += [cap - used.rss for cap in _cgroup_caps()]
    return max(0, min(limits))


def _cgroup_caps() -> Iterator[int]:
    """The cap of this process's control group and of each one above it, in both versions of cgroups."""
    for line in _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else []:
        _, controllers, name = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            group, file = Path(name.lstrip("/")), "memory.limit_in_bytes" if controllers else "memory.max"
            for folder in (group, *group.parents):
                with suppress(OSError, ValueError):  # a container hides some groups, and "max" is no cap
                    yield int((_CGROUPS / controllers / folder / file).read_text())


def require_memory(needed: float, what: str, device: object = "cpu") -> None:
    """Refuse `what` if its `needed` bytes are not to be had on `device`."""
    if needed > SMALL_JOB:
        free = available_memory(str(device))
        require(
            needed <= free, f"{what} needs {needed / 1e9:,.1f} GB, but only {free / 1e9:,.1f} GB is free on {device}"
        )


def chunk_size(bytes_per_vector: int, device: torch.device, what: str, vectors: float = math.inf) -> int:
    """How many of the `vectors` to process at once.

    On a CPU that is near the size of the cache, but enough for large matrix products. On a GPU it is up to a quarter
    of the free memory, in steps of two, so that the size does not change from call to call.
    """
    require_memory(bytes_per_vector, what, device)
    if device.type == "cuda":
        small = vectors * bytes_per_vector <= SMALL_JOB
        budget = SMALL_JOB if small else min(2**34, 2 ** available_memory(str(device)).bit_length() // 8)
        return max(1, budget // bytes_per_vector)
    _keep_freed_memory()
    per_thread = max(2**25 // bytes_per_vector, min(256, 2**26 // bytes_per_vector))
    return max(1, per_thread * min(torch.get_num_threads(), 8))


@cache
def _keep_freed_memory() -> None:
    """Once glibc has freed a block this large, it reuses smaller ones instead of faulting in new pages for each."""
    torch.empty(2**25 - 2**14, dtype=torch.uint8)
