"""The GPU tests and benchmarks in one run, with one file of results.

    python benchmarks/gpu.py [--out reports/gpu.md] [tests training inference sequential]

The package need not be installed, only its dependencies; batched OMP comes with `pip install '.[peers]'`. Each section
runs alone, in a process of its own, and its output is added to the file line by line.
"""

import argparse
import os
import subprocess
import sys
import time
from datetime import datetime
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
WORKERS = min(12, os.cpu_count() or 1)

SECTIONS = {
    "tests": (
        "Every test that has a GPU in it",
        ["-m", "pytest", "-q", "--tb=short", "--show-capture=no", "-n", str(WORKERS), "-k", "cuda or triton"],
    ),
    "training": (
        "A training step. The target is 12 times the eager one",
        ["benchmarks/speed.py", "--device", "cuda", "training"],
    ),
    "inference": (
        "A trained network. The target is 30 times batched OMP",
        ["benchmarks/speed.py", "--device", "cuda", "inference"],
    ),
    "sequential": (
        "Sequential VAMPire. The target is 30 times the printed algorithm",
        ["benchmarks/sequential.py", "--device", "cuda"],
    ),
}


def run(section, write):
    """Whether the section ended without an error."""
    title, words = SECTIONS[section]
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
    write(f"\n## {title}\n\n`python {subprocess.list2cmdline(words)}`\n\n```\n")
    started, output = time.perf_counter(), {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([sys.executable, *words], cwd=ROOT, env=environment, **output) as process:
        for line in process.stdout:
            write(line)
    outcome = f"FAILED with status {process.returncode}" if process.returncode else "Finished"
    write(f"```\n\n{outcome} after {time.perf_counter() - started:.0f} s.\n")
    return not process.returncode


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", default=list(SECTIONS))
    parser.add_argument("--out", type=Path, default=Path("reports/gpu.md"))
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"unknown section {unknown.pop()}: choose from {', '.join(SECTIONS)}")
    if not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no GPU")

    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    with arguments.out.open("a", encoding="utf-8") as file:

        def write(text):
            for stream in (file, sys.stdout):
                print(text, end="", file=stream, flush=True)

        write(f"\n# {torch.cuda.get_device_name()}, torch {torch.__version__}, {datetime.now():%Y-%m-%d %H:%M}\n")
        failed = [section for section in arguments.sections if not run(section, write)]
    print(f"\nResults: {arguments.out}")
    sys.exit(f"error: {', '.join(failed)} failed" if failed else 0)


if __name__ == "__main__":
    main()
