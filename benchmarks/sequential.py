"""Speed of sequential VAMPire through `unfold.recover`, beside Algorithm 1 as printed, on the paper's problem.

python benchmarks/sequential.py --device cpu     # against the NumPy reference, and on complex data
python benchmarks/sequential.py --device cuda    # against the N x N algorithm, batched in double precision
"""

import argparse
import math
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import unfold

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from reference import vampire as reference

M, N, COUNT, NOISE_VAR, PASSES, UPDATES = 50, 100, 5, 10**-1.7, 10, 400
ACTIVITY = COUNT / N
ORDERS = "natural", "random", "ascending", "descending"
SINGLE_RULES = "minv", "maxv", "rv", "minv+maxv", "rv+minv"

Solver = Callable[[Tensor, Tensor], Tensor]
Trials = tuple[Tensor, Tensor, Tensor]


def draw(trials: int, device: str, dtype: torch.dtype = torch.float32) -> Trials:
    """A, x and y in single precision, with a new matrix and power profile for each trial."""
    generator = torch.Generator(device).manual_seed(0)
    A = torch.randn(trials, M, N, generator=generator, device=device, dtype=dtype)
    A *= 0.2 ** (torch.rand(trials, 1, N, generator=generator, device=device).argsort() / (N - 1))
    A *= math.sqrt(N) / A.norm(dim=(1, 2), keepdim=True)
    x = unfold.ternary(ACTIVITY).sample((trials, 1, N), dtype, generator, COUNT)
    noise = math.sqrt(NOISE_VAR) * torch.randn(trials, M, generator=generator, device=device, dtype=dtype)
    return A, x[:, 0], (x @ A.mT)[:, 0] + noise


def recover(schedule: str, iterations: int) -> Solver:
    options = {"prior": unfold.ternary(ACTIVITY), "noise_var": NOISE_VAR, "schedule": schedule}
    return lambda A, y: unfold.recover(A, y, "seq_vampire", iterations=iterations, **options).x


def numpy_reference(A: Tensor, y: Tensor) -> Tensor:
    pairs = zip(y.double().numpy(), A.double().numpy())
    return torch.tensor(np.stack([reference.sequential_vampire(*p, NOISE_VAR, ACTIVITY, PASSES)[-1] for p in pairs]))


def printed(device: str) -> Solver:
    """Algorithm 1 in natural order, in place on a batch of N x N covariances, with the MMSE from a table."""
    low, high, knots = math.log(1e-4), math.log(1e2), 2048
    table = torch.tensor(reference.mmse(np.exp(np.linspace(low, high, knots)), ACTIVITY), device=device).clamp(1e-12)
    bias = math.log(ACTIVITY / 2 / (1 - ACTIVITY))

    def solve(A: Tensor, y: Tensor) -> Tensor:
        A, y = A.double(), y.double()
        Phi = NOISE_VAR * torch.linalg.inv(A.mT @ A + NOISE_VAR / ACTIVITY * torch.eye(N, device=device))
        Phi, mean = Phi.contiguous(), (y.unsqueeze(1) @ A @ Phi)[:, 0] / NOISE_VAR
        x, site_mean, site_var = torch.zeros_like(mean), torch.zeros_like(mean), torch.full_like(mean, ACTIVITY)
        for j in list(range(N)) * PASSES:
            column, old_mean, old_var = Phi[:, j].clone(), site_mean[:, j], site_var[:, j]
            r_var = 1 / (1 / column[:, j] - 1 / old_var).clamp(1e-12, 1e12)  # (10)
            r = r_var * (mean[:, j] / column[:, j] - old_mean / old_var)
            logits = torch.stack([bias + (r - 0.5) / r_var, torch.zeros_like(r), bias - (r + 0.5) / r_var])
            plus, zero, minus = logits.softmax(0)
            x[:, j], x_var = plus - minus, zero * (plus + minus) + 4 * plus * minus  # (6), (12)
            mmse = table[((r_var.log() - low) * ((knots - 1) / (high - low))).round().clamp(0, knots - 1).long()]
            push = mmse / (r_var - mmse) * (x[:, j] - r)
            new_mean, new_var = x[:, j] + push, x_var.clamp(1e-8) + push**2  # (13), (14)
            drop = old_var - new_var
            step = column / (new_var * old_var + drop * column[:, j]).unsqueeze(1)
            mean += (old_var * new_mean - new_var * old_mean - drop * mean[:, j]).unsqueeze(1) * step  # (15)
            Phi.addcmul_((drop.unsqueeze(1) * step).unsqueeze(2), column.unsqueeze(1), value=-1)  # (16)
            site_mean[:, j], site_var[:, j] = new_mean, new_var
        return x

    return solve


def measure(name: str, solve: Solver, trials: Trials, count: int | None = None, repeats: int = 3) -> float:
    """Print and return the median seconds per million trials, on the first `count` of them, after a warm-up."""
    A, x, y = (field[:count] for field in trials)
    solve(A[:16], y[:16]).cpu()
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        estimate = solve(A, y)
        estimate[0, 0].item()  # waits for a GPU
        seconds.append((time.perf_counter() - start) * 1e6 / len(y))
    ser = (reference.quantize(estimate.real.cpu().numpy(), COUNT) != x.cpu().numpy()).mean()
    print(f"{name:34} {np.median(seconds):10.2f} s per million trials   SER {ser:.2e} on {len(y):,}", flush=True)
    return float(np.median(seconds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--trials", type=int, help="by default 5,000 on the CPU and 100,000 on a GPU")
    arguments = parser.parse_args()
    if arguments.device == "cpu":
        trials, threads = draw(arguments.trials or 5_000, "cpu"), torch.get_num_threads()
        slow = measure("NumPy reference, ascending", numpy_reference, trials, 20)
        fast = measure(f"unfold, ascending, {threads} thread(s)", recover("ascending", PASSES), trials)
        print(f"{PASSES} ascending passes: {slow / fast / threads:.0f} times faster per trial and thread")
        slower = measure("the same, complex", recover("ascending", PASSES), draw(len(trials[0]), "cpu", torch.cfloat))
        print(f"Complex data take {slower / fast:.1f} times as long")
        return

    print(torch.cuda.get_device_name())
    trials = draw(arguments.trials or 100_000, "cuda")
    slow = measure("printed algorithm, natural", printed("cuda"), trials, 20_000, repeats=2)
    passes = {name: measure(f"unfold, {name}", recover(name, PASSES), trials) for name in ORDERS}
    singles = [measure(f"unfold, {name}", recover(name, UPDATES), trials, repeats=1) for name in SINGLE_RULES]
    print(f"{PASSES} natural passes: {slow / passes['natural']:.1f} times faster")
    print(f"{PASSES} passes in each of the four orders: {sum(passes.values()):.1f} s per million trials")
    print(f"{UPDATES} updates by each of the five rules: {sum(singles):.1f} s per million trials")


if __name__ == "__main__":
    main()
