"""Threads for the CPU kernels, as many as torch uses."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

import torch

THREAD_WORK = 2**21  # multiplications that are worth starting a thread for


def share(work: Callable[[int, int], None], batch: int, cost: int) -> None:
    """Call `work(first, last)` on parts of a batch whose vectors take about `cost` multiplications each."""
    threads = min(torch.get_num_threads(), batch, batch * cost // THREAD_WORK)
    if threads <= 1:
        work(0, batch)
    else:
        edges = [batch * thread // threads for thread in range(threads + 1)]
        list(_pool(os.getpid(), torch.get_num_threads()).map(work, edges[:-1], edges[1:]))


@lru_cache(maxsize=1)
def _pool(process: int, threads: int) -> ThreadPoolExecutor:
    """A forked process inherits no threads, and so needs its own."""
    return ThreadPoolExecutor(threads)
