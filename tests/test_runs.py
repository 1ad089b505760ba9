"""A run among its surroundings: the user's files, a notebook, a cluster, and the program that calls it."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import ENVIRONMENT, QUICK, small_problem
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import unfold
from unfold.machine import memory
from unfold.training import loop, resuming
from unfold.training.ranks import Ranks
from unfold.training.run import run

SHORT = QUICK | {"layers": 1, "device": "cpu"}


def stop_in_the_first_round(monkeypatch, number):
    """Send this process a signal, as the run saves its state."""
    save = loop.Stagewise.save

    def save_then_signal(self):
        monkeypatch.setattr(loop.Stagewise, "save", save)
        save(self)
        signal.raise_signal(number)

    monkeypatch.setattr(loop.Stagewise, "save", save_then_signal)


def resumed(folder, **files):
    config = resuming.stored_config(folder)
    config.resume, config.problem = folder, config.problem.changed(**files)
    return run(config, quiet=True)


@pytest.fixture
def stopped_on_files(monkeypatch):
    """A stopped run in project/run, which read project/private/data.npz."""
    rng, data = np.random.default_rng(0), Path("project/private/data.npz")
    data.parent.mkdir(parents=True)
    np.savez(data, A=rng.normal(size=(12, 20)), X=rng.normal(size=(60, 20)), other=rng.normal(size=(12, 20)))
    problem = unfold.Problem(matrix_file=f"{data}:A", signal_file=f"{data}:X")
    stop_in_the_first_round(monkeypatch, signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        unfold.train(problem=problem, out="project/run", **SHORT)


def report(checkpoint):
    return unfold.evaluate(checkpoint, methods=[], trials=4, quiet=True)


def test_checkpoints_name_no_folder_but_find_their_files(stopped_on_files, monkeypatch, tmp_path):
    Path("project").rename("renamed")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    resumed("../renamed/run")
    assert report("../renamed/run").results
    for name in ("model.ckpt", "state.ckpt", "config.yaml"):
        stored = Path("../renamed/run", name).read_bytes()
        assert b"data.npz:X" in stored and b"private" not in stored and tmp_path.name.encode() not in stored


def test_a_moved_file_is_asked_for_and_checked(stopped_on_files):
    Path("project/private").rename("moved")
    with pytest.raises(unfold.InputError, match="data.npz is not in .*private: .* problem.signal_file="):
        resumed("project/run")
    with pytest.raises(unfold.InputError, match="matrix has changed"):
        resumed("project/run", signal_file="moved/data.npz:X", matrix_file="moved/data.npz:other")
    resumed("project/run", signal_file="moved/data.npz:X")
    assert report("project/run").results

    shutil.copy("project/run/model.ckpt", "alone.ckpt")
    with pytest.raises(unfold.InputError, match="problem.signal_file="):
        report("alone.ckpt")
    shutil.copy("moved/data.npz", ".")
    assert report("alone.ckpt").results


def test_an_interrupt_stays_an_interrupt_and_can_be_repeated(monkeypatch):
    stop_in_the_first_round(monkeypatch, signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        unfold.train(problem=small_problem(), **SHORT)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_sigterm_is_only_noted_until_the_round_ends(monkeypatch):
    stop_in_the_first_round(monkeypatch, signal.SIGTERM)
    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        unfold.train(problem=small_problem(), out="run", **SHORT)
    assert torch.load("run/state.ckpt")["progress"]["total_steps"] == 4 and signal.getsignal(signal.SIGTERM) == before


def test_a_notebook_is_refused_several_devices_before_anything_is_written(monkeypatch):
    monkeypatch.setattr(sys, "ps1", "In : ", raising=False)
    with pytest.raises(unfold.InputError, match="need a script"):
        unfold.train(problem=small_problem(), devices=2, out="run", **SHORT)
    assert not Path("run").exists()


def srun_task(rank, tasks):
    """What srun tells a task that has a node to itself."""
    counts = dict.fromkeys(("NTASKS", "STEP_NUM_TASKS", "NNODES"), tasks)
    told = counts | {"PROCID": rank, "NODEID": rank, "LOCALID": 0, "NTASKS_PER_NODE": 1, "JOB_NAME": "train"}
    return {f"SLURM_{name}": str(value) for name, value in told.items()}


@pytest.mark.parametrize("job", [srun_task(0, 1) | {"SLURM_ARRAY_TASK_ID": "3"}, srun_task(1, 2)])
def test_a_job_of_an_array_or_one_task_of_many_trains_alone(job, monkeypatch):
    alone = unfold.train(problem=small_problem(), **SHORT)
    monkeypatch.setattr(os, "environ", os.environ | job)
    network = unfold.train(problem=small_problem(), out="run", **SHORT)
    torch.testing.assert_close(network.state_dict(), alone.state_dict(), atol=0, rtol=0)
    assert "loss" in EventAccumulator("run").Reload().Tags()["scalars"]


def test_sruns_tasks_are_ranks_if_the_devices_count_them(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ | srun_task(2, 3))
    ranks = Ranks("cpu", 3)
    assert (ranks.rank, ranks.count, ranks.fabric.local_rank, ranks.fabric.world_size) == (2, 3, 0, 3)
    with pytest.raises(unfold.InputError, match="devices is 2, but 3 ranks were started"):
        Ranks("cpu", 2)
    del os.environ["SLURM_NTASKS_PER_NODE"]
    with pytest.raises(unfold.InputError, match="--ntasks-per-node"):
        Ranks("cpu", 3)


NODE = f"""
import os, pytest, torch, unfold
from pathlib import Path

problem, drawn = unfold.Problem(m=12, n=20), []
with pytest.raises(unfold.InputError, match="ranks differ"):
    unfold.train(problem=problem, lr=int(os.environ["RANK"]), **{SHORT})

def draw(count, generator, stream="train"):
    batch = unfold.Problem.draw(problem, count, generator, stream)
    drawn.extend([batch.signal] if stream == "train" else [])
    return batch

problem.draw = draw
network = unfold.train(problem=problem, out="run", **{SHORT | {"layers": 2}})
torch.save((network.state_dict(), torch.stack(drawn)), "seen.pt")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface as Linux does")
def test_two_nodes_under_torchrun_end_with_the_same_weights():
    Path("node.py").write_text(NODE)
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    nodes = []
    for name in "01":  # each has a disk of its own
        Path(name).mkdir()
        words = [sys.executable, "-m", "torch.distributed.run", *meeting, f"--node-rank={name}", "../node.py"]
        nodes.append(subprocess.Popen(words, cwd=name, env=ENVIRONMENT | {"GLOO_SOCKET_IFNAME": "lo"}))
    try:
        assert [node.wait(100) for node in reversed(nodes)] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()

    (weights, signals), (other_weights, other_signals) = (torch.load(f"{name}/seen.pt") for name in "01")
    torch.testing.assert_close(weights, other_weights, atol=0, rtol=0)
    torch.testing.assert_close(weights, unfold.load("0/run").state_dict(), atol=0, rtol=0)
    assert weights["layers.1.B.delta"].any()
    assert signals.shape == other_signals.shape == (12, QUICK["batch_size"] // 2, 1, 20)
    assert not any(map(torch.equal, signals, other_signals))
    assert [path.name for path in Path("1").iterdir()] == ["seen.pt"]


@pytest.mark.skipif(sys.platform != "linux", reason="control groups are Linux's")
@pytest.mark.parametrize(
    ("memberships", "files"),
    [
        ("0::/job/step/task", {"job/memory.max": 2**33, "job/step/task/memory.max": "max"}),
        ("5:cpu:/\n4:memory:/job/step\n0::/", {"memory/job/memory.limit_in_bytes": 2**33}),
        ("4:memory:/docker/hidden", {"memory/memory.limit_in_bytes": 2**33}),
    ],
)
def test_the_cap_of_any_enclosing_control_group_counts(memberships, files, monkeypatch):
    for name, content in (files | {"memberships": memberships}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{content}\n")
    monkeypatch.setattr(memory, "_MEMBERSHIPS", Path("memberships"))
    monkeypatch.setattr(memory, "_CGROUPS", Path())
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: type("Memory", (), {"available": 2**40}))
    assert 2**30 < memory.available_memory() < 2**33


@pytest.mark.parametrize(("platform", "hint"), [("linux", "'resume=my run'"), ("win32", '"resume=my run"')])
def test_the_hint_to_resume_suits_the_shell(platform, hint, monkeypatch):
    folder = Path("my run")
    monkeypatch.setattr(sys, "platform", platform)
    assert resuming.hint(folder) == hint


def test_signals_that_are_all_zero_are_refused_before_anything_is_written():
    with pytest.raises(unfold.InputError, match="validation signals are zero"):
        unfold.train(problem=small_problem(activity=1e-9), out="run", **SHORT)
    assert not Path("run").exists()


def test_a_network_that_ends_without_a_finite_error_is_not_saved(monkeypatch):
    monkeypatch.setattr(loop.Stagewise, "fit", lambda self, _: self.network.layer(0).B.delta.data.fill_(1e38))
    with pytest.raises(unfold.InputError, match="diverges"):
        unfold.train(problem=small_problem(), out="run", **SHORT)
    assert not Path("run/model.ckpt").exists()


def test_what_is_no_model_or_no_problem_is_named():
    network = unfold.load(Path(__file__).parent / "checkpoints/version-1/lista.ckpt")
    for model, cause in ((network, "not a network"), (network.layer(0), "its class"), (lambda size: size, "'size'")):
        with pytest.raises(unfold.InputError, match=cause):
            unfold.train(model, small_problem())
    with pytest.raises(unfold.InputError, match="problem must be"):
        unfold.train("lista", network.A)
