"""The project as a whole: its manual, examples, experiments, wheel and the direction of its imports."""

import ast
import os
import re
import runpy
import shlex
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import numpy as np
import pytest
import scipy.io
from hydra.core.global_hydra import GlobalHydra
from support import ENVIRONMENT, QUICK, ROOT, arguments, sparse_problem

import unfold
from unfold.cli import evaluate, recover, train
from unfold.training import run as training

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def call(module, words, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["command", *words])
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    try:
        module.main()
    finally:
        GlobalHydra.instance().clear()


@pytest.fixture
def short_training(monkeypatch):
    """Every run takes a few steps, whatever its settings say."""
    whole = training.run

    def shortened(config, *others):
        for key, most in {"steps": 2, "joint_steps": 2, "batch_size": 8, "validation_size": 8}.items():
            setattr(config.training, key, min(most, getattr(config.training, key)))
        return whole(config, *others)

    monkeypatch.setattr(training, "run", shortened)
    monkeypatch.setattr(train, "run", shortened)


@pytest.fixture
def users_files():
    A, x, y, _ = sparse_problem(150, 250, count=30)
    scipy.io.savemat("A.mat", {"A": A})
    scipy.io.savemat("Y.mat", {"Y": y.T})
    np.savez("data.npz", A=A, y=y)
    np.savetxt("y.csv", y, delimiter=",")
    np.save("X.npy", x)
    unfold.train(out="checkpoints/mine", **QUICK | {"steps": 0})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manuals_code_runs(page, users_files, short_training, monkeypatch):
    """Python blocks and `unfold-recover` run. The other two commands are parsed, and their settings checked."""
    text, names = page.read_text(encoding="utf-8"), {}
    for block in re.findall(r"^```python\n(.*?)^```", text, re.M | re.S):
        exec(block, names)
    for line in re.findall(r"^unfold-recover (.*)", text, re.M):
        call(recover, shlex.split(line, comments=True), monkeypatch)
    for name, line in re.findall(r"python (train|evaluate)\.py([^`\n]*)", text):
        words = shlex.split(line, comments=True)
        if not {"--help", "--multirun"} & set(words):
            call({"train": train, "evaluate": evaluate}[name], [*words, "--cfg", "job"], monkeypatch)
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.stem)
def test_the_examples_run(path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(path), "5"])
    runpy.run_path(str(path))
    printed = capsys.readouterr().out
    assert "Report:" in printed or "Found [-31   4  12]" in printed


@pytest.mark.parametrize("path", sorted((ROOT / "conf/experiment").glob("*.yaml")), ids=lambda path: path.stem)
def test_the_experiments_run(path, short_training, monkeypatch):
    """Each file's second line names its command."""
    if "train.py" in path.read_text().splitlines()[1]:
        call(train, [f"experiment={path.stem}", "layers=2", "out=run"], monkeypatch)
        assert unfold.load("run").depth == 2
    else:
        small = ["sweep.m=[20,40]", "sweep.activity=[0.02,0.1]"] if path.stem == "phase_transition" else []
        small += ["problem.m=15", "problem.n=25"] if "sbl" in path.stem or "lamp" in path.stem else []
        call(evaluate, [f"experiment={path.stem}", "trials=4", "out=report", *small], monkeypatch)
        assert Path("report/figure.pdf").stat().st_size and len(Path("report/results.csv").read_text().splitlines()) > 4


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX layout of environments")
def test_the_wheel_works_outside_the_checkout(users_files):
    """The new environment borrows this one's dependencies, but not its copy of the package."""
    subprocess.run([sys.executable, "-m", "build", "--outdir", "dist", ROOT], check=True, capture_output=True)
    venv.create("new")
    here = Path("new").absolute()
    next(here.glob("lib/*/site-packages")).joinpath("borrowed.pth").write_text(sysconfig.get_path("purelib"))
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}

    def run(program, *words):
        done = subprocess.run([here / "bin" / program, *words], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    run("python", "-m", "pip", "install", "--no-deps", "--ignore-installed", *Path("dist").glob("*.whl"))
    assert run("python", "-c", "import unfold; print(unfold.__file__)").startswith(str(here))
    run("unfold-train", "layers=2", "training.steps=2", "training.joint_steps=0", "out=run")
    assert "oracle" in run("unfold-evaluate", "checkpoint=run", "trials=4", "methods=[recover]")
    assert "(30, 250)" in run("unfold-recover", "data.npz:y", "-o", "x.npy", "--matrix", "data.npz:A")


@pytest.mark.skipif(sys.platform != "linux", reason="the cap is read from Linux's limits")
def test_a_request_past_a_memory_cap_is_refused_with_its_size():
    words = ["bash", "-c", 'ulimit -v 12000000; exec "$@"', "-", *arguments("train", "problem.n=1500000", "device=cpu")]
    done = subprocess.run(words, env=ENVIRONMENT, capture_output=True, text=True, timeout=120)
    assert re.fullmatch(r"error: .* needs [\d,.]+ GB, but only [\d.]+ GB is free on cpu\n", done.stderr)


LEVELS = [
    {
        "errors",
        "paths",
        "limits",
        "locations",
        "machine",
        "upgrades",
        "storage",
        "files",
        "config",
        "algebra",
        "onednn",
        "inputs",
        "dictionary",
        "matrix",
    },
    {"priors", "measurement"},
    {"layers", "fast"},  # a layer picks its kernel, which takes the layer's types
    {"methods", "models", "network", "checkpoint", "driver"},
    {"recovery", "pretrained", "problems"},
    {"training", "evaluation"},  # a run ends with a figure, and a report may train what it compares
    {"cli", "__init__"},
]


def test_imports_run_one_way():
    level = {name: height for height, names in enumerate(LEVELS) for name in names}
    for path in (ROOT / "unfold").rglob("*.py"):
        own = path.relative_to(ROOT / "unfold").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    package, part, *_ = *f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split("."), ""
                    assert package != "unfold" or level[part] <= level[own], f"{path} imports {part}"
                    assert own == {"hydra": "cli", "lightning": "training"}.get(package, own), (
                        f"{path} imports {package}"
                    )
