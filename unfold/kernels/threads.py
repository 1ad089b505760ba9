"""Threads for the CPU kernels, as many as torch uses."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache
from typing import Any

import torch

from unfold.machine.arithmetic import Borrowed

THREAD_WORK = 2**21  # multiplications that are worth starting a thread for


def share(work: Callable[[int, int], None], batch: int, cost: int, at_once: int | None = None) -> None:
    """Call `work(first, last)` on parts of a batch whose vectors take about `cost` multiplications each.

    Threads take one part after another, of no more than `at_once` vectors.
    """
    if batch * cost < 2 * THREAD_WORK:
        return work(0, batch)
    threads = min(torch.get_num_threads(), batch, batch * cost // THREAD_WORK)
    threads = threads if threading.main_thread().is_alive() else 1  # once Python is ending, no pool takes work
    parts = min(batch, threads * -(-batch // (threads * (at_once or batch))))
    edges = [batch * part // parts for part in range(parts + 1)]
    work(0, 0)  # so that any compiling is met with in the caller's thread
    with _ONE_BLAS_THREAD:
        list((_pool(os.getpid(), torch.get_num_threads()).map if threads > 1 else map)(work, edges[:-1], edges[1:]))
    return None


@lru_cache(maxsize=1)
def _pool(process: int, threads: int) -> ThreadPoolExecutor:
    """A forked process inherits no threads, and so needs its own."""
    return ThreadPoolExecutor(threads)


@cache
def _blas() -> Any:
    """Numba's products go to SciPy's BLAS, which would start threads of its own in each of ours."""
    import scipy.linalg.cython_blas  # noqa: F401
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


@cache
def has_small_products() -> bool:
    """Whether that BLAS multiplies small matrices without rearranging them first, as OpenBLAS does with AVX-512."""
    return any(each.get("architecture") in ("SkylakeX", "Cooperlake", "SapphireRapids") for each in _blas().info())


_ONE_BLAS_THREAD = Borrowed(lambda undo: undo.enter_context(_blas().limit(limits=1)))
