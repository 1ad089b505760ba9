"""The sections of speed.py that time whole programs, each in a process of its own."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import peers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from timing import first_and_steady, sample, seconds, show

import unfold

ROOT = Path(__file__).resolve().parent.parent


def python(*words, threads=None):
    environment = os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    return subprocess.run(
        [sys.executable, *map(str, words)], check=True, stdout=subprocess.PIPE, text=True, env=environment
    ).stdout


def training(device, plot):
    ways = {
        "eager": ["training.cuda_graph=false"],
        "CUDA graph (default)": [],
        "compiled too": ["training.compile=true"],
    }
    spent, steps = {}, 150
    for name, overrides in ways.items() if device == "cuda" else [("eager", [])]:
        with tempfile.TemporaryDirectory() as folder:
            joint = [
                "training.steps=0",
                f"training.joint_steps={steps}",
                "training.batch_size=1000",
                "training.patience=9999",
            ]
            python(ROOT / "train.py", f"device={device}", f"out={folder}", *joint, *overrides, threads=1)
            rounds = [event.value for event in EventAccumulator(folder).Reload().Scalars("step_ms")]
            spent[f"train.py, {name}"] = float(np.median(rounds[1:])), 0.05 * (rounds[0] - rounds[1])
    if step := peers.deepinv_step(150, 250, 10, 1000, device):
        first, steady = first_and_steady(step, 5, 3)
        spent["deepinv"] = 1e3 * steady, first
    rows = [[name, ms, spent["train.py, eager"][0] / ms, first] for name, (ms, first) in spent.items()]
    show("One joint step of 10 layers at batch 1,000", rows, ["", "ms", "times eager", "set-up (s)"])


def commands(device, plot):
    with tempfile.TemporaryDirectory() as folder:
        A, _, y = sample(unfold.Problem(), 10, "cpu")
        np.savez(f"{folder}/data.npz", A=A, y=y)
        recover = ["-c", "from unfold.cli.recover import main; main()", f"{folder}/data.npz:y", "-o", f"{folder}/x.npy"]
        quick = {
            "import torch": ["-c", "import torch"],
            "import unfold": ["-c", "import unfold"],
            "unfold-recover, 10 vectors": [*recover, "--matrix", f"{folder}/data.npz:A", "--overwrite"],
        }
        spent = {name: min(seconds(partial(python, *words)) for _ in range(7)) for name, words in quick.items()}
        run, on = f"{folder}/run", f"device={device}"
        spent["train.py"] = seconds(partial(python, ROOT / "train.py", f"out={run}", on))
        spent["evaluate.py"] = seconds(
            partial(python, ROOT / "evaluate.py", f"checkpoint={run}", f"out={folder}/report", on)
        )
    rows = [[name, time, time - spent["import torch"]] for name, time in spent.items()]
    show("Whole commands, on all cores", rows, ["", "seconds", "beyond importing torch"])


SCALE = """
import resource, sys, time, torch, unfold
problem, count = unfold.Problem(), int(sys.argv[1])
y = next(problem.batches("test", 1000, 1000)).measurement.y[:, 0].repeat(count // 1000, 1)
unfold.recover(problem.A, y[:1000])
before, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
result = unfold.recover(problem.A, y)
output = sum(part.nbytes for part in result._replace(coefficients=None) if part is not None)
extra = 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) - output
print(time.perf_counter() - started, extra / 1e6)
"""


def scale(device, plot):
    rows = [[count, *map(float, python("-c", SCALE, count).split())] for count in (100_000, 1_000_000)]
    show("recover at 150x250 on all cores of the CPU", rows, ["vectors", "seconds", "MB beyond input and output"])
