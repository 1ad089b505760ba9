import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import QUICK, small_problem

import unfold
from unfold.models import MODELS
from unfold.network import checkpoint

STORED = Path(__file__).parent / "checkpoints"


@pytest.fixture
def network():
    return unfold.train(problem=small_problem(mismatch=0.1), layers=2, out="run", **QUICK)


@pytest.mark.parametrize("path", sorted(STORED.glob("*/*.ckpt")), ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_released_checkpoints_give_the_same_outputs(path):
    """These files are never regenerated: a new format adds a folder."""
    stored = torch.load(path)
    torch.testing.assert_close(unfold.load(path)(stored["y"]), stored["x"], atol=1e-4, rtol=0)


def test_every_model_has_a_released_checkpoint():
    assert set(MODELS) <= {path.stem for path in STORED.glob("*/*.ckpt")}


def test_a_checkpoint_keeps_both_matrices_and_its_config(network):
    loaded, problem = unfold.load("run/model.ckpt"), small_problem(mismatch=0.1)
    assert torch.equal(loaded.A, problem.A) and torch.equal(loaded.true_A, problem.true_A)
    assert loaded.config["problem"]["mismatch"] == 0.1


class Trap:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_damaged_foreign_and_newer_files_are_named(network):
    whole, stored = Path("run/model.ckpt").read_bytes(), torch.load("run/model.ckpt")
    Path("cut.ckpt").write_bytes(whole[: len(whole) // 2])
    Path("empty.ckpt").touch()
    torch.save({"weights": torch.ones(2)}, "foreign.ckpt")
    torch.save(stored | {"config": Trap()}, "code.ckpt")
    torch.save(stored | {"version": 99}, "newer.ckpt")
    torch.save(stored | {"weights": {}}, "hollow.ckpt")
    causes = {"cut": "cut off", "empty": "cut off", "foreign": "not an unfold", "code": "not an unfold"}
    for name, cause in (causes | {"newer": "version 99", "hollow": "does not fit", "absent": "no checkpoint"}).items():
        with pytest.raises(unfold.InputError, match=cause):
            unfold.load(f"{name}.ckpt")
    assert not Path("ran").exists()


def test_a_failed_write_leaves_the_old_file(network, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    before = {path: path.read_bytes() for path in Path("run").iterdir()}
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        checkpoint.save(network, Path("run/model.ckpt"), more=torch.ones(9))
    assert before == {path: path.read_bytes() for path in Path("run").iterdir()}


@pytest.mark.parametrize(
    ("y", "layers", "cause"),
    [
        (torch.ones(12, 3), None, "transpose"),
        (torch.full((12,), torch.nan), None, "NaN"),
        (torch.ones(12, dtype=torch.complex64), None, "complex"),
        (torch.ones(12), 3, "has 2 layers"),
    ],
)
def test_a_y_that_does_not_fit_is_named(network, y, layers, cause):
    with pytest.raises(unfold.InputError, match=cause):
        network(y, layers)


def test_a_network_follows_the_shape_and_precision_of_y(network):
    y = torch.randn(2, 3, 12, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    x = network(y)
    assert x.shape == (2, 3, 20) and x.dtype == torch.float64 and network(y[:0]).shape == (0, 3, 20)
    torch.testing.assert_close(network(y[1, 2].float()), x[1, 2].float(), atol=1e-4, rtol=0)
    many = y[0, 0].expand(30_000, 12)  # several chunks
    torch.testing.assert_close(network(many)[-1], x[0, 0])
    torch.testing.assert_close(network.double()(y.float()), x.float())


def test_a_network_of_snapshots_does_not_pool_unrelated_vectors():
    network = unfold.train("vamp_sbl", small_problem(snapshots=3), layers=1, **QUICK)
    assert network(torch.ones(5, 3, 12)).shape == (5, 3, 20)
    with pytest.raises(unfold.InputError, match="3 snapshots"):
        network(torch.ones(100, 12))


def test_gradients_flow_after_a_call_in_inference_mode(network):
    network = unfold.load("run")
    with torch.inference_mode():
        network(torch.ones(12))
    y = torch.ones(12, requires_grad=True)
    network(y).sum().backward()
    assert y.grad.any()


@pytest.mark.parametrize(("model", "is_complex"), [("lamp_sbl", False), ("vamp_sbl", True), ("vampire", False)])
def test_an_exported_network_runs_without_this_package(model, is_complex):
    problem = small_problem(complex=is_complex)
    network = unfold.train(model, problem, layers=2, **QUICK)
    y = next(problem.batches("test", 7, 7)).measurement.y[:, 0]
    network.export("net.pt2")
    torch.save((y, network(y)), "expected.pt")
    code = (
        "import sys; sys.modules['unfold'] = None; import torch; y, x = torch.load('expected.pt');"
        "torch.testing.assert_close(torch.export.load('net.pt2').module()(y), x, atol=1e-4, rtol=0)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_export_refuses_a_name_that_promises_another_format(network):
    with pytest.raises(unfold.InputError, match="not ONNX"):
        network.export("net.onnx")
    assert not Path("net.onnx").exists()
