"""On a matrix with few rows, only the vectors that the fast layers leave shaky are searched."""

import numpy as np
import pytest
import pywt
import scipy.signal
import torch
from hard_cases import dct_rows, draw, filtered, gaussian, hadamard_rows
from support import nmse_db, sparse_problem

import unfold
from unfold.operators.base import Matrix
from unfold.recovery import default
from unfold.recovery.few_rows import mistakes_show

SEED = 11


@pytest.fixture
def searched(monkeypatch):
    """The sizes of the batches that reach the check."""
    sizes, check = [], default.checked
    monkeypatch.setattr(default, "checked", lambda start, some: sizes.append(len(some.y)) or check(start, some))
    return sizes


@pytest.mark.parametrize(
    ("kind", "passes"),
    [
        (gaussian, True),
        (dct_rows, True),
        (hadamard_rows, False),  # its cosines are small, but a few columns depend on each other exactly
        (filtered(lambda _: scipy.signal.firwin(17, 0.5)), False),
    ],
)
def test_a_matrix_that_hides_mistakes_is_noticed(kind, passes, device):
    A = torch.tensor(kind(np.random.default_rng(SEED), 32, 64), dtype=torch.float32, device=device)
    with torch.no_grad():
        assert mistakes_show(Matrix(A[None])) == passes


def test_few_vectors_are_searched_and_those_make_the_difference(searched):
    A, x, y, _ = draw("30x50", SEED, 3000)
    A, y = np.float32(A), np.float32(y)
    error = nmse_db(unfold.recover(A, y).x, x)
    assert 0 < sum(searched) < 0.05 * len(y)
    assert error < nmse_db(unfold.recover(A, y, "search").x, x) + 0.5
    assert error < nmse_db(unfold.recover(A, y, iterations=40).x, x) - 1


@pytest.mark.parametrize(("is_complex", "snapshots", "told"), [(0, 1, False), (1, 1, True), (0, 3, False)])
def test_a_checked_answer_is_as_good_as_the_searchs_in_any_batch(is_complex, snapshots, told, searched, device):
    A, x, y, noise_var = sparse_problem(30, 50, 40, 17, is_complex, snapshots=snapshots, seed=SEED)
    options = {"joint": True, "noise_var": noise_var if told else None, "device": device}
    whole = unfold.recover(A, y, **options)
    assert sum(searched) > 20 and nmse_db(whole.x, x) < nmse_db(unfold.recover(A, y, "search", **options).x, x) + 0.5
    np.testing.assert_allclose(unfold.recover(A, y[:30:-1], **options).x, whole.x[:30:-1], atol=1e-6)


def test_the_kernels_screen_agrees_with_the_stages(monkeypatch):
    A, _, y, _ = draw("30x50", SEED, 1500)  # enough to wait for the kernel
    screened = unfold.recover(A, y)
    monkeypatch.setattr(default, "shortcut", lambda *_: None)
    staged = unfold.recover(A, y)
    assert np.array_equal(screened.status, staged.status)
    for field in ("x", "nonzero", "error"):
        np.testing.assert_allclose(getattr(screened, field), getattr(staged, field), rtol=1e-4, atol=1e-5)


def test_a_real_signal_still_gets_the_smooth_prior():
    A, rows = gaussian(np.random.default_rng(SEED), 32, 64), pywt.data.ascent()[::8, 256:320] * 1.0
    x = np.concatenate(pywt.wavedec(rows, "haar"), -1)
    assert nmse_db(unfold.recover(A, x @ A.T).x, x) < nmse_db(unfold.recover(A, x @ A.T, "search").x, x) - 1
