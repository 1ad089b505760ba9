"""Default `recover` against the best classical solver on each problem of hard_cases.py, and how well `ok` warns.

    python benchmarks/hard_problems.py [--device cuda] [--seeds 7 8 9] [--cases blur1 dct2x]

Each classical solver gets its best setting, picked on these very vectors. Errors are pooled over the seeds and floored
at -80 dB. `--cache FOLDER` keeps the classical results between runs.
"""

import argparse
import itertools
import time
from pathlib import Path

import numpy as np
from hard_cases import CASES, Draw, draw
from tabulate import tabulate

import unfold

FLOOR_DB = -80
LARGEST_MACKAY = 2**32  # M^2 N, beyond which it would take an hour


def squared_errors(problem: Draw, x: np.ndarray) -> np.ndarray:
    return ((x - problem.x) ** 2).sum(1)


def oracle_errors(problem: Draw) -> np.ndarray:
    """The expected error of LMMSE on the true support."""
    errors = []
    for x in problem.x:
        A, power = problem.A[:, x != 0], np.mean(x[x != 0] ** 2) if x.any() else 1
        squares, noise_var = np.linalg.eigvalsh(A.T @ A).clip(0), problem.noise_var or 1e-12 * power
        errors.append(np.sum(noise_var / (squares + noise_var / power)))
    return np.array(errors)


def classical_errors(problem: Draw, device: str) -> dict[str, np.ndarray]:
    def errors(method: str, count: int | None = None, **options) -> np.ndarray:
        x = unfold.recover(problem.A, problem.y[:count], method, device=device, **options).x
        with np.errstate(over="ignore"):  # a solver may diverge
            return ((x - problem.x[:count]) ** 2).sum(1)

    found = {"omp": errors("omp", noise_var=problem.noise_var)}
    for start, iterations in itertools.product(("data", "columns"), (50, 300)):
        found[f"uamp_sbl {start} {iterations}"] = errors("uamp_sbl", start=start, iterations=iterations)
    best = min(values.mean() for values in found.values())
    (M, N), few = problem.A.shape, len(problem.y) // 16
    for iterations in (20, 60):  # MacKay's solver is slow, so it runs on all vectors only where the first few are close
        left_out = M * M * N > LARGEST_MACKAY or errors("mackay_sbl", few, iterations=iterations).mean() > 3 * best
        found[f"mackay_sbl {iterations}"] = (
            np.inf + found["omp"] if left_out else errors("mackay_sbl", iterations=iterations)
        )
    return found | {"oracle": oracle_errors(problem)}


def cached_classical_errors(problem: Draw, device: str, path: Path | None) -> dict[str, np.ndarray]:
    if path and path.exists():
        return dict(np.load(path))
    errors = classical_errors(problem, device)
    if path:
        path.parent.mkdir(exist_ok=True)
        np.savez(path, **errors)
    return errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seeds", type=int, nargs="+", default=[7, 8, 9])
    parser.add_argument("--cases", nargs="+", default=list(CASES))
    parser.add_argument("--cache", type=Path)
    arguments = parser.parse_args()

    unfold.recover(np.eye(2), np.ones(2))  # Numba's start is no part of any problem's time
    rows, counts = [], []
    for name in arguments.cases:
        parts, seconds = [], 0.0
        for seed in arguments.seeds:
            problem = draw(name, seed)
            path = arguments.cache and arguments.cache / f"{name}-{seed}.npz"
            started = time.perf_counter()
            result = unfold.recover(problem.A.astype("f4"), problem.y.astype("f4"), device=arguments.device)
            seconds += time.perf_counter() - started
            energy = ((problem.x if problem.x.any() else problem.y) ** 2).sum(1)
            own = {"recover": squared_errors(problem, result.x), "energy": energy, "ok": result.ok}
            parts.append(own | cached_classical_errors(problem, arguments.device, path))
        pooled = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
        ok, energy, oracle = pooled.pop("ok"), pooled.pop("energy"), pooled.pop("oracle")
        gross = (pooled["recover"] > 0.1 * energy) & (pooled["recover"] > 10 * oracle)
        good = pooled["recover"] < 10**-1.5 * energy
        counts.append([len(ok), gross.sum(), (gross & ok).sum(), good.sum(), (good & ~ok).sum()])
        db = {key: 10 * np.log10(max(e.sum() / energy.sum(), 10 ** (FLOOR_DB / 10))) for key, e in pooled.items()}
        ours, best = db.pop("recover"), min(db, key=db.get)
        flags = 100 * np.mean([~ok, gross, gross & ok], 1)
        rows.append([name, ours, db[best], best.split()[0], ours - db[best], *flags, 1e3 * seconds / len(ok)])

    headers = ["problem", "recover", "classical", "which", "behind", "not ok %", "gross %", "and ok %", "ms/vector"]
    print(tabulate(rows, headers, "github", floatfmt=".1f"))
    behind, worst = np.array([row[4] for row in rows]), max(rows, key=lambda row: row[7])
    vectors, gross, missed, good, alarms = np.sum(counts, 0)
    print(f"At most 1 dB behind on {(behind <= 1).sum()} of {len(rows)}; at worst {behind.max():.1f} dB behind.")
    print(f"Of {vectors} vectors, {gross} are gross and {missed} of those ok: {missed / vectors:.2%} of all.")
    print(f"That share is largest on {worst[0]}: {worst[7]:.1f}%.")
    print(f"Of the {good} vectors below -15 dB, {alarms / good:.1%} are not ok.")


if __name__ == "__main__":
    main()
