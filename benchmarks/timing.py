"""The clock, the data and the tables that the benchmarks share."""

import math
import time
from collections.abc import Callable

import torch
from tabulate import tabulate


def seconds(function: Callable[[], object], calls: int = 1) -> float:
    """Wall time per call, once the GPU has finished too."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(calls):
        function()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return (time.perf_counter() - started) / calls


def first_and_steady(function: Callable[[], object], warm_up: int = 0, budget: float = 0.6) -> tuple[float, float]:
    """The time of the first 1 + `warm_up` calls together, and the best of three later timings of one call."""
    first = seconds(function) + sum(seconds(function) for _ in range(warm_up))
    once = seconds(function) if first < 20 or warm_up else first
    if once > budget:
        return first, once
    return first, min(seconds(function, max(1, min(1000, int(budget / 3 / once)))) for _ in range(3))


def race(functions: list[Callable[[], object]], rounds: int = 7, budget: float = 10.0) -> list[float]:
    """The best time of each. They take turns of two calls, so that all meet the same machine."""
    best, started = [math.inf] * len(functions), time.perf_counter()
    for done in range(rounds):
        if done < 2 or time.perf_counter() - started < budget:
            best = [min(so_far, seconds(function), seconds(function)) for so_far, function in zip(best, functions)]
    return best


def nmse_db(estimate, x):
    error = torch.as_tensor(estimate).to(x.device) - x[: len(estimate)]
    return round(10 * math.log10(error.abs().square().sum() / x[: len(estimate)].abs().square().sum()), 2)


def show(title, rows, headers):
    print(f"\n## {title}\n\n{tabulate(rows, headers, 'github', floatfmt='.4g', missingval='-')}", flush=True)


def sample(problem, count, device):
    batch = next(problem.batches("test", count, count, device))
    return batch.true_A[0], batch.signal[:, 0], batch.measurement.y[:, 0]
