"""The accuracy of default `recover`, on synthetic problems and on public files that you supply.

python benchmarks/accuracy.py synthetic
python benchmarks/accuracy.py calibration             how true result.error and result.nonzero come
python benchmarks/accuracy.py file PROBLEM.npz        A, and x and y as columns
python benchmarks/accuracy.py noiseless A.mat X.npy   x as columns
python benchmarks/accuracy.py channels H.mat:NAME RUN 16x64xK channels, and a run of experiment=mmwave
"""

import sys
import tempfile

import numpy as np
from hard_cases import draw
from tabulate import tabulate

import unfold
from unfold.files import read_array

CALIBRATED = "blur1", "blur2", "blur2dec", "dct2x", "ricker", "lowpass65", "30x50"


def report(*given, **settings):
    with tempfile.TemporaryDirectory() as folder:
        return unfold.evaluate(*given, out=folder, quiet=True, **settings)


def synthetic():
    rows, matched = [], {"method": "vamp", "step": 0.8, "iterations": 40, "every": 40}
    cases = [{"kappa": kappa, "snr_db": snr} for kappa in (None, 1, 100) for snr in (0, 10, 20, 30, 40)]
    for changes in [*cases, {"complex": True}]:
        trials = 10_000 if changes.get("snr_db") == 20 else 2000
        found = report(None, unfold.Problem(**changes), ["recover", matched], trials=trials, bounds=[])
        rows.append([changes, found.value("recover"), found.value("vamp")])
    for name in ("activity", "doa"):
        rows.append([name, report(None, name, ["recover"], bounds=[]).value("recover"), None])
    print(tabulate(rows, ["problem", "recover", "matched VAMP"], "github", floatfmt=".2f"))


def calibration():
    """3,000 vectors each. The probabilities fall into bins, of which the one that is furthest off is shown."""
    draws = {name: [draw(name, seed)[:3] for seed in range(100, 115)] for name in CALIBRATED}
    for snr_db in (5, 10, 20, 30, 40):
        problem = unfold.Problem(snr_db=snr_db)
        batch = next(problem.batches("test", 3000, 3000))
        draws[f"i.i.d., {snr_db} dB"] = [(problem.A, batch.signal[:, 0].numpy(), batch.measurement.y[:, 0].numpy())]
    rows = []
    for name, parts in draws.items():
        results, x = [unfold.recover(A, y) for A, _, y in parts], np.concatenate([part[1] for part in parts])
        found, error, nonzero = (
            np.concatenate([getattr(r, key) for r in results]) for key in ("x", "error", "nonzero")
        )
        squared, bins = ((found - x) ** 2).sum(1), np.digitize(nonzero, [0.1, 0.3, 0.5, 0.7, 0.9])
        true = np.mean(squared / (found**2).sum(1))
        off = max((nonzero[bins == k].mean() - (x[bins == k] != 0).mean() for k in range(6)), key=abs)
        rows.append([name, *10 * np.log10([squared.sum() / (x**2).sum(), true, error.mean()]), off])
    headers = ["problem", "NMSE", "mean true error", "mean of error", "nonzero is off by"]
    print(tabulate(rows, headers, "github", floatfmt=".2f"))


def by_iterations(A, x, y):
    for iterations in (6, 16, None):
        result = unfold.recover(A, y.T, iterations=iterations)
        print(f"iterations={iterations}: {10 * np.log10(np.sum((result.x - x.T) ** 2) / np.sum(x**2)):.2f} dB")


def file(path):
    by_iterations(*(read_array(f"{path}:{name}") for name in "Axy"))


def noiseless(matrix, signals):
    A, x = read_array(matrix), read_array(signals)
    by_iterations(A, x, A @ x)


def channels(path, run):
    """The last 21 channels are the test set: as they are, and with all angles moved by 3 and 11 bins of the DFT."""
    network, H = unfold.load(run), read_array(path)
    moved = H.copy()
    moved[..., -21:] *= np.exp(2j * np.pi * np.add.outer(3 * np.arange(16) / 16, 11 * np.arange(64) / 64))[..., None]
    for name, examples in {"as they are": H, "rotated": moved}.items():
        problem = unfold.Problem("mmwave", A=network.A, signals=examples, test_examples=21, validation_examples=4)
        found = report(network, problem, [{"method": "omp", "iterations": 60}], trials=420)
        print(name, {row["method"]: round(row["value"], 2) for row in found.summary})


if __name__ == "__main__":
    commands = {command.__name__: command for command in (synthetic, calibration, file, noiseless, channels)}
    if len(sys.argv) < 2 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    commands[sys.argv[1]](*sys.argv[2:])
