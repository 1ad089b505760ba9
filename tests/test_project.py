"""The project as a whole: its manual, examples, experiments, wheel and the direction of its imports."""

import ast
import csv
import graphlib
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import scipy.io
from hydra.core.global_hydra import GlobalHydra
from support import ENVIRONMENT, QUICK, ROOT, arguments, sparse_problem

import unfold
from unfold.cli import evaluate, recover, train
from unfold.settings.config import preset
from unfold.training import run as training

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def call(module, words, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["command", *words])
    monkeypatch.setattr(sys.modules["__main__"], "__file__", "command", raising=False)  # as a script has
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


class Checked(Exception):
    """A command has passed all its checks, and would now begin its work."""


def check_command(name, line, monkeypatch):
    """A training that names its folder runs, for later commands to use. Any other command stops before its work."""
    words = [word for word in shlex.split(line, comments=True) if not word.startswith("hydra/launcher=")]
    folders = [word.partition("=")[2] for word in words if word.startswith(("out=", "resume="))]
    if name == "train" and folders:
        if f"out={folders[0]}" in words:
            shutil.rmtree(folders[0], ignore_errors=True)
        call(train, words, monkeypatch)
        assert unfold.load(folders[0]).depth
    elif "--help" not in words:
        with monkeypatch.context() as patches, pytest.raises(Checked):
            patches.setattr(training, "_validation_set", Mock(side_effect=Checked))
            patches.setattr("unfold.evaluation.run.new_folder", Mock(side_effect=Checked))
            call({"train": train, "evaluate": evaluate}[name], words, monkeypatch)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manuals_code_runs(page, users_files, short_training, monkeypatch):
    text, names = page.read_text(encoding="utf-8"), {}
    for block in re.findall(r"^```python\n(.*?)^```", text, re.M | re.S):
        exec(block, names)
    for line in re.findall(r"^unfold-recover (.*)", text, re.M):
        call(recover, shlex.split(line, comments=True), monkeypatch)
    for name, line in re.findall(r"python (train|evaluate)\.py([^`\n]*)", text):
        check_command(name, line, monkeypatch)
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link


@pytest.mark.parametrize(("name", "line"), [("train", "problem.activity=10"), ("evaluate", "methods=[vamb]")])
def test_a_wrong_command_in_the_manual_would_be_noticed(name, line, monkeypatch):
    with pytest.raises(SystemExit, match="error: "):
        check_command(name, line, monkeypatch)


def final_nmse_db(method):
    with next(Path("reports").glob("*/results.csv")).open(encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if (row["method"], row["metric"]) == (method, "nmse_db")]
    return float(rows[-1]["value"])


def run_example(name, steps, monkeypatch):
    """Its variables, after a training that is far shorter than its own."""
    monkeypatch.setattr(sys, "argv", [name, str(steps)])
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


def test_every_example_has_a_test():
    assert all(f"test_the_{path.stem}_example" in " ".join(globals()) for path in (ROOT / "examples").glob("*.py"))


def test_the_activity_example_finds_the_active_users(monkeypatch):
    names = run_example("activity", 20, monkeypatch)
    assert ((names["power"] > 0.1) != (names["batch"].x[0, 0] != 0)).sum() <= 2
    assert final_nmse_db("checkpoint") < final_nmse_db("mackay_sbl") < -8


def test_the_doa_example_finds_the_sources(monkeypatch):
    names = run_example("doa", 0, monkeypatch)
    assert names["angles"][names["peaks"]].tolist() == [-31, 4, 12]


def test_the_mmwave_example_beats_the_linear_estimate(monkeypatch):
    names = run_example("mmwave", 30, monkeypatch)
    assert names["net"](names["y"]).shape == (8, 32)
    assert final_nmse_db("checkpoint") < final_nmse_db("fitted_lmmse") - 3


def test_the_own_layer_example_learns(monkeypatch):
    run_example("own_layer", 40, monkeypatch)
    assert final_nmse_db("checkpoint") < -8


def test_the_own_signals_example_beats_solvers_that_know_no_examples(monkeypatch):
    run_example("own_signals", 5, monkeypatch)
    assert final_nmse_db("checkpoint") < final_nmse_db("vamp") - 2


@pytest.mark.parametrize("path", sorted((ROOT / "conf/experiment").glob("*.yaml")), ids=lambda path: path.stem)
def test_the_experiments_run(path, short_training, monkeypatch):
    if preset("experiment", path.stem)["command"] == "train":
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


# Each part has a level of its own, and imports only those before it.
LEVELS = ["errors", "machine", "files", "settings", "algebra", "inputs", "operators", "priors", "measurement"]
LEVELS += ["formulas", "kernels", "layers", "methods", "models", "solving", "network", "problems", "recovery"]
LEVELS += ["training", "evaluation", "cli", "__init__"]
PACKAGE = ROOT / "unfold"


def imports():
    """Each module's dotted name with those that it imports, at any depth of its code."""
    for path in PACKAGE.rglob("*.py"):
        own = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    yield own, f"{getattr(node, 'module', '')}.{alias.name}".strip(".")


def test_imports_run_one_way():
    for own, imported in imports():
        (package, part, *_), own_part = f"{imported}.".split("."), own.split(".")[1]
        assert package != "unfold" or LEVELS.index(part) <= LEVELS.index(own_part), f"{own} imports {imported}"
        assert package != "lightning" or own_part == "training", f"{own} imports {imported}"


def test_no_two_modules_import_each_other():
    pairs, graph = list(imports()), graphlib.TopologicalSorter()
    modules = {own for own, _ in pairs}
    for own, imported in pairs:
        graph.add(own, *{imported, imported.rpartition(".")[0]} & modules)
    assert set(graph.static_order()) == modules  # it raises on a cycle


def test_the_package_stays_easy_to_survey():
    assert len(list(PACKAGE.glob("*.py"))) <= 9
    assert not [path for path in PACKAGE.rglob("*.py") if len(path.read_text(encoding="utf-8").splitlines()) > 300]
