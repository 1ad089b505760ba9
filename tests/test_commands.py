"""The three commands, as users type them."""

import csv
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import torch
from hydra.core.global_hydra import GlobalHydra
from support import ENVIRONMENT, arguments, command, nmse_db, sparse_problem

import unfold
from unfold.cli import evaluate, recover, train

SMALL = ["problem.m=12", "problem.n=20", "layers=2", "device=cpu", "training.validation_size=50"]
SHORT = [*SMALL, "training.steps=4", "training.joint_steps=4"]


@pytest.fixture
def run(monkeypatch, capsys):
    """Call a command's main in this process; returns what it printed, or its error."""

    def call(module, *words):
        monkeypatch.setattr(sys, "argv", ["command", *map(str, words)])
        monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
        try:
            module.main()
        except SystemExit as stop:
            return str(stop.code)
        finally:
            GlobalHydra.instance().clear()
        return "".join(capsys.readouterr())

    return call


def weights(folder):
    return torch.cat([value.flatten() for value in unfold.load(folder).state_dict().values()])


def test_train_evaluate_and_recover_with_awkward_paths(run):
    folder = Path("données a=1,b (it's ${x})")
    folder.mkdir()
    A, x, y, _ = sparse_problem()
    scipy.io.savemat(folder / "data.mat", {"A": A, "Y": y.T})
    settings = ["layers=5", "training.steps=25", "training.joint_steps=0", "problem.snr_db=30"]
    assert "Checkpoint:" in run(train, f"problem.matrix_file={folder}/data.mat:A", f"out={folder}/run", *settings)

    (folder / "data.mat").rename(folder / "moved.mat")  # the checkpoint holds its matrix
    assert "oracle" in run(evaluate, f"checkpoint={folder}/run", f"out={folder}/report", "trials=20", "iterations=3")
    with (folder / "report/results.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert list(rows[0]) == ["method", "iteration", "metric", "value", "low", "high", "trials"]
    assert [row["iteration"] for row in rows if row["method"] == "checkpoint"] == list("12345")

    run(recover, f"{folder}/moved.mat:Y", "-o", folder / "X.mat", "--checkpoint", folder / "run")
    assert nmse_db(scipy.io.loadmat(folder / "X.mat")["x"], x.T) < -20


def test_evaluate_takes_the_newest_run_and_leaves_no_litter(run):
    run(train, *SHORT)
    assert "checkpoint" in run(evaluate, "trials=10", "iterations=2")
    assert sorted(path.name for path in Path().iterdir()) == ["checkpoints", "reports"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["problem.kapa=3"], "problem.kapa"),
        (["model=lamp_sbI"], "unknown model 'lamp_sbI'"),
        (["model.rige=1"], "rige"),
        (["model.ridge=big"], "model.ridge"),
        (["problem.m=many"], "problem.m must be a whole number, not 'many'"),
        (["layers=2.5"], "layers must be a whole number, not '2.5'"),
        (["problem.complex=maybe"], "must be true or false"),
        (["seed=1,2"], "add --multirun"),
        (["-m", "layers=2,x"], "layers must be a whole number, not 'x'"),
        (["-m", "problem.kappa=null,1e2,.5e1", "problem.complex=True,maybe"], "must be true or false"),
        (["problem.snapshots=1e9"], "1,000,000,000 snapshots"),
        (["problem.activity=10"], "problem.activity"),
        (["problem.kappa=0.5"], "problem.kappa"),
        (["problem.snr_db=nan"], "problem.snr_db"),
        (["layers=0"], "layers"),
        (["device=tpu"], "tpu"),
        (["problem.matrix_file=absent.npy"], "absent.npy"),
        (["problem.n=10000000000"], "GB"),
        (["model=exact_sbl", "problem.m=2000", "problem.n=4000", "training.batch_size=10000"], "GB"),
        (["resume=absent"], "no run to resume"),
        (["layers"], "layers"),
        (["+layer=3"], "no setting 'layer'"),
        (["model=vamp_sbl", "model.hidden=true"], "model.hidden of vamp_sbl cannot be True"),
        (["problem=mixture", "problem.snr_db=30"], "mixture takes no problem.snr_db"),
        (["experiment=sbl_fig3b"], "belongs to evaluate.py"),
    ],
)
def test_bad_settings_get_one_line_and_write_nothing(run, words, cause):
    message = run(train, *words)
    assert message.startswith("error: ") and cause in message and "\n" not in message
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "no finished run"),
        (["methods=[vamb]"], "vamb"),
        (["methods=[lista]"], "must be trained"),
        (["methods=[vamp,vamp]"], "label"),
        (["methods=[{method:vamp,label:'=1+1'}]"], "label"),
        (["methods=[{method:vamp,damping:1}]"], "damping"),
        (["methods=[{method:pretrained,step:1}]"], "step"),
        (["methods=[{model:lamp,device:cpu}]"], "device"),
        (["methods=[{model:lamp,ridge:-1}]"], "ridge"),
        (["experiment=doa"], "belongs to train.py"),
        (["methods=[vamp]", "errors=10"], "ser"),
        (["methods=[vamp]", "iterations=1e12"], "1,000,000,000,000 iterations needs"),
        (["methods=[vamp]", "sweep.activity=[0.1,2]"], "activity"),
    ],
)
def test_bad_reports_get_one_line_and_write_nothing(run, words, cause):
    message = run(evaluate, *words)
    assert message.startswith("error: ") and cause in message
    assert not list(Path().iterdir())


def test_numbers_and_lists_may_be_typed_plainly(run):
    words = ["problem.m=12", "problem.n=2e1", "trials=1e1", "iterations=2", "methods=vamp,omp", "sweep.snr_db=10"]
    run(evaluate, *words, "out=report")
    with Path("report/results.csv").open() as file:
        rows = {(row["method"], row["trials"], float(row["snr_db"])) for row in csv.DictReader(file)}
    assert {("vamp", "10", 10), ("omp", "10", 10)} <= rows


def test_a_failed_allocation_gets_one_line(run, monkeypatch):
    monkeypatch.setattr(train, "run", lambda _: torch.empty(10**18, dtype=torch.uint8))
    assert run(train).startswith("error: out of memory")


def test_nothing_is_overwritten_and_a_finished_run_resumes_harmlessly(run):
    run(train, *SHORT, "out=run")
    stored = {path: path.read_bytes() for path in Path("run").iterdir()}
    assert "never overwritten" in run(train, *SHORT, "out=run")
    assert "never overwritten" in run(evaluate, "checkpoint=run", "out=run")
    assert "problem.m was 12, not 13" in run(train, "resume=run", "problem.m=13")
    assert "model.name was lamp_sbl, not vampire" in run(train, "resume=run", "model=vampire")
    assert "Checkpoint:" in run(train, "resume=run")
    assert "Checkpoint:" in run(train, "resume=run", *SHORT, "problem.snr_db=20")
    assert stored == {path: path.read_bytes() for path in Path("run").iterdir()}


def test_either_way_of_setting_the_noise_wins_over_the_preset(run):
    run(train, *SHORT, "problem=ternary", "problem.snr_db=30", "out=a")
    run(train, *SHORT, "problem.noise_var=0.5", "out=b")
    assert unfold.load("a").facts.noise_var == pytest.approx(0.05 * 20 / 12 / 1000, rel=1e-4)
    assert unfold.load("b").facts.noise_var == 0.5


@pytest.mark.parametrize("launcher", ["basic", "joblib"])
def test_a_multirun_gives_each_job_a_folder(launcher):
    done = command("train", *SHORT, "--multirun", "seed=1,2", f"hydra/launcher={launcher}")
    assert done.returncode == 0, done.stderr
    assert sorted(unfold.load(path).config["seed"] for path in Path("checkpoints").glob("*/*/model.ckpt")) == [1, 2]


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
def test_a_run_survives_every_kind_of_stop(run):
    settings = [*SMALL, "training.steps=200", "training.joint_steps=2500", "training.patience=9999"]
    run(train, *settings, "out=whole")
    state = Path("stopped/state.ckpt")
    for stop, status in ((signal.SIGKILL, -9), (signal.SIGTERM, 143), (signal.SIGINT, 130)):
        words, before = (
            (["resume=stopped"], state.stat().st_mtime_ns) if state.exists() else ([*settings, "out=stopped"], 0)
        )
        process = subprocess.Popen(arguments("train", *words), env=ENVIRONMENT, stderr=subprocess.PIPE, text=True)
        while process.poll() is None and not (state.exists() and state.stat().st_mtime_ns != before):
            time.sleep(0.02)
        time.sleep(0.2)
        process.send_signal(stop)
        message = process.communicate()[1]
        assert process.returncode == status and "Traceback" not in message
        assert stop == signal.SIGKILL or "resume=stopped" in message
    run(train, "resume=stopped")
    assert torch.equal(weights("whole"), weights("stopped"))


def test_two_ranks_agree_with_each_other_and_with_one_process():
    Path("ranks.py").write_text(
        "import os, sys, torch, unfold\n"
        "problem = unfold.Problem(m=30, n=50)\n"
        "net = unfold.train(problem=problem, layers=4, steps=50, joint_steps=100, devices=2, device='cpu', out='two')\n"
        "torch.save(net.state_dict(), f\"rank{os.environ.get('LOCAL_RANK', 0)}.pt\")\n"
    )
    environment = ENVIRONMENT | {
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    }
    done = subprocess.run([sys.executable, "ranks.py"], env=environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0 and "distributed" not in done.stderr, done.stderr
    torch.testing.assert_close(torch.load("rank0.pt"), torch.load("rank1.pt"), atol=0, rtol=0)

    problem = unfold.Problem(m=30, n=50)
    one = unfold.train(problem=problem, layers=4, steps=50, joint_steps=100, device="cpu", quiet=True)
    batch = next(problem.batches("test", 20000, 20000))
    single, double = (nmse_db(net(batch.measurement.y), batch.signal.numpy()) for net in (one, unfold.load("two")))
    assert abs(single - double) < 0.2


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("suffix", [".npy", ".csv", ".npz", ".mat"])
def test_the_output_follows_the_input(run, transpose, suffix):
    from unfold.files import read_array

    A, x, y, _ = sparse_problem(is_complex=True)
    np.savez("data.npz", A=A, y=y.T if transpose else y)
    assert "Wrote" in run(recover, "data.npz:y", "-o", f"x{suffix}", "--matrix", "data.npz:A")
    estimate = read_array(f"x{suffix}" + (":x" if suffix in (".npz", ".mat") else ""))
    assert nmse_db(estimate, x.T if transpose else x) < -30


def test_recover_names_what_is_wrong(run):
    A, x, y, _ = sparse_problem(count=40)
    np.savez("data.npz", A=A, y=y, short=y[:5, :7], noise=np.random.default_rng(0).normal(size=(3, 40)))
    given = ["-o", "x.npy", "--matrix", "data.npz:A"]
    assert "--vectors rows|columns" in run(recover, "data.npz:y", *given)
    assert "M = 40" in run(recover, "data.npz:short", *given)
    assert "noise_var" in run(recover, "data.npz:y", *given, "--vectors", "rows", "--method", "omp")
    assert "--checkpoint" in run(recover, "data.npz:y", "-o", "x.npy")
    assert not Path("x.npy").exists()
    assert "3 of 3 vectors" in run(recover, "data.npz:noise", *given)
    assert "--overwrite" in run(recover, "data.npz:y", *given, "--vectors", "rows")
    run(recover, "data.npz:y", *given, "--vectors", "rows", "--overwrite")
    assert nmse_db(np.load("x.npy"), x) < -30


def test_recover_counts_the_vectors_on_which_a_checkpoint_diverges(run):
    from unfold.network import checkpoint

    run(train, *SHORT, "model=lamp_sbl_paper", "out=run")
    network = unfold.load("run")
    np.save("y.npy", network.A.T[:5])
    assert "Warning" not in run(recover, "y.npy", "-o", "x.npy", "--checkpoint", "run")
    network.layer(1).B.delta.copy_(100 * network.A.T)
    checkpoint.save(network, Path("broken.ckpt"))
    said = run(recover, "y.npy", "-o", "broken.npy", "--checkpoint", "broken.ckpt")
    assert "5 of 5 vectors should not be trusted: 5 diverged" in said


def test_importing_the_package_leaves_the_heavy_libraries_out():
    code = "import sys, unfold; print({'lightning', 'hydra', 'numba', 'scipy', 'matplotlib'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], env=ENVIRONMENT, text=True).strip() == "set()"
