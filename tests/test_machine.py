"""The same answers whatever the calling program has set in torch, which stays as it was."""

import threading
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from support import QUICK, small_problem

import unfold
from unfold.machine.arithmetic import plain_arithmetic

BACKENDS = torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul, torch.backends.mkldnn.conv


def settings():
    precisions = [backend.fp32_precision for backend in BACKENDS]
    return torch.get_default_dtype(), torch.get_default_device(), torch.is_autocast_enabled("cpu"), *precisions


@contextmanager
def changed(setter, value):
    try:
        setter(value)
        yield
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_default_device(None)
        torch.set_float32_matmul_precision("highest")
        for backend in BACKENDS:
            backend.fp32_precision = "none"


CHANGES = {
    "autocast": lambda device: torch.autocast(device),
    "double": lambda device: changed(torch.set_default_dtype, torch.float64),
    "device": lambda device: changed(torch.set_default_device, "meta" if device == "cpu" else device),
    "medium": lambda device: changed(torch.set_float32_matmul_precision, "medium"),
    "tf32": lambda device: changed(lambda value: setattr(torch.backends, "fp32_precision", value), "tf32"),
}


def answers(device, folder):
    problem = small_problem(dictionary="dct")
    unfold.train("vamp_sbl", problem, layers=2, hidden=4, device=device, out=folder, **QUICK)
    y = next(problem.batches("test", 64, 64, device)).measurement.y
    report = unfold.evaluate(folder, methods=["mackay_sbl"], iterations=2, trials=8, device=device, quiet=True)
    return y, unfold.load(folder).to(device)(y), [row["value"] for row in report.results]


@pytest.mark.parametrize("change", CHANGES)
def test_entry_points_ignore_torchs_settings_and_leave_them(change, device, monkeypatch):
    monkeypatch.setattr("unfold.evaluation.run.draw_report", lambda *_: None)  # figures take most of the time
    monkeypatch.setattr("unfold.training.summary._draw", lambda *_: None)
    expected = answers(device, "plain")
    with CHANGES[change](device):
        before, found, after = settings(), answers(device, "changed"), settings()
    assert before == after
    torch.testing.assert_close(found, expected, atol=0 if device == "cpu" else 1e-5, rtol=0)


@pytest.mark.parametrize("change", ["medium", "tf32"])
def test_products_are_in_full_precision_by_both_of_torchs_switches(change):
    with CHANGES[change]("cpu"):
        with plain_arithmetic():
            assert torch.get_float32_matmul_precision() == "highest" and not torch.backends.cuda.matmul.allow_tf32
            assert torch.backends.mkldnn.matmul.fp32_precision == "ieee"
        if change == "medium":
            assert torch.get_float32_matmul_precision() == "medium"
        else:
            torch.backends.fp32_precision = "ieee"
            assert torch.backends.cuda.matmul.fp32_precision == "ieee"


def test_the_last_thread_to_leave_puts_the_settings_back():
    inside, leave = threading.Event(), threading.Event()

    @plain_arithmetic()
    def work():
        inside.set()
        leave.wait()

    with CHANGES["double"]("cpu"):
        first = threading.Thread(target=work)
        first.start()
        inside.wait()
        with plain_arithmetic():
            leave.set()
            first.join()
            assert torch.get_default_dtype() == torch.float32
        assert torch.get_default_dtype() == torch.float64


def test_tables_with_boolean_and_nullable_columns_are_numbers():
    pandas = pytest.importorskip("pandas")
    rng = np.random.default_rng(0)
    columns = {"u": rng.normal(size=40), "flag": rng.random(40) < 0.5, "count": rng.integers(-5, 5, 40)}
    table = pandas.DataFrame(columns)
    y = 2 * table.u + table.flag + 0.01 * rng.normal(size=40)
    expected = unfold.recover(table.astype(float), y).x
    for A, vector in ((table, y), (table.convert_dtypes(), y.convert_dtypes())):
        np.testing.assert_allclose(unfold.recover(A, vector).x, expected, atol=1e-9)
    with pytest.raises(unfold.InputError, match="column 'name' of A"):
        unfold.recover(table.assign(name="1"), y)
    with pytest.raises(unfold.InputError, match="A contains NaN"):
        unfold.recover(table.convert_dtypes().shift(), y)
