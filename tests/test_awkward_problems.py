"""Default `recover` on what users really bring."""

import numpy as np
import pytest
import pywt
import torch
from hard_cases import blur, draw, wavelets
from sklearn.linear_model import Lasso
from support import nmse_db, normal, sparse_problem

import unfold
from unfold.operators.base import Matrix
from unfold.recovery.default import MISLED
from unfold.recovery.self_test import overconfidence

SEED = 11


def errors(estimate, x):
    return np.sum(abs(estimate - x) ** 2, -1) / np.sum(abs(x) ** 2, -1)


MOST_DB = {"dct2x": -30, "ricker": -33, "lowpass65": -55, "steps": -36, "cos+sin": -32, "faint": -26, "10x20": -28}
MOST_DB |= {"polynomials": -33, "dominant": -83, "image_mask": -14}
AMBIGUOUS_DB = {"blur2": -29, "blur2dec": -25, "wavelet_mask": -20}  # without the worst twentieth of the vectors


@pytest.mark.parametrize(("name", "most_db"), (MOST_DB | AMBIGUOUS_DB).items())
def test_hard_problems_reach_their_accuracy(name, most_db, device):
    """On some problems a few vectors have two explanations, and the mean of 60 would hang on those."""
    A, x, y, _ = draw(name, SEED, 12 if name == "image_mask" else 60)
    found = unfold.recover(A.astype("f4"), y.astype("f4"), device=device).x
    kept = np.argsort(np.sum((found - x) ** 2, 1))[: -3 if name in AMBIGUOUS_DB else None]
    assert nmse_db(found[kept], x[kept]) < most_db


@pytest.mark.parametrize(
    ("name", "misleads"),
    [("lowpass65", True), ("ricker", True), ("boxcar", True), ("spikes+dct", False), ("kappa100", False)],
)
def test_a_matrix_tests_itself(name, misleads, device):
    A = torch.tensor(draw(name, SEED, 1).A, dtype=torch.float32, device=device)
    assert bool(overconfidence(Matrix(A[None])) > MISLED) == misleads


def test_one_pair_of_equal_columns_is_noticed():
    A, x, _, _ = sparse_problem(80, 160, count=4)
    A[:, 1], x[:, :2] = A[:, 0], [5, 0]
    result = unfold.recover(A, x @ A.T + 0.01 * normal(np.random.default_rng(0), (4, 80)))
    assert (result.status == "uncertain").all() and (abs(result.nonzero[:, :2] - 0.5) < 0.4).all()


def test_fast_layers_alone_are_not_trusted_on_a_blur():
    A, _, y, _ = draw("blur2", SEED, 5)
    assert not unfold.recover(A, y, iterations=20).ok.any()


def test_no_size_switches_the_search_off():
    A, x, y, _ = draw("blur1630", SEED, 2)
    result = unfold.recover(A, y)
    assert nmse_db(result.x, x) < -27 and result.ok.all()


def test_an_unsettled_vector_is_searched():
    A, x, y, _ = draw("random65", 13)
    assert nmse_db(unfold.recover(A, y, iterations=40).x, x) > -45 > -52 > nmse_db(unfold.recover(A, y).x, x)


@pytest.mark.parametrize("lead_db", [40, 70, 110])
@pytest.mark.parametrize("oversampling", [1, 4])
def test_a_strong_tone_hides_no_weak_ones(lead_db, oversampling, device):
    rng = np.random.default_rng(SEED)
    times = rng.permutation(256)[:100] if oversampling == 1 else np.arange(64)
    A = np.exp(2j * np.pi * np.outer(times, np.arange(256)) / 256) / len(times) ** 0.5
    x = np.zeros((10, 256), complex)
    x[:, 20::30], x[:, 0] = np.exp(2j * np.pi * rng.random((10, 8))), 10 ** (lead_db / 20)
    result = unfold.recover(A, x @ A.T + 0.014 * normal(rng, (10, len(times)), True), device=device)
    assert nmse_db(result.x[:, 1:], x[:, 1:]) < -34 and result.ok.all()


@pytest.mark.parametrize("strength", [1e-3, 1e-7, 1e-14, 1e-30, 0])
@pytest.mark.parametrize("size", [(20, 30), (60, 100)])
def test_unused_weak_columns_do_no_harm(strength, size):
    A, x, _, _ = sparse_problem(*size, count=50, seed=SEED)
    x[:, :2], x[:, 2] = 0, 1
    y = np.float32(x @ A.T + 0.02 * normal(np.random.default_rng(0), (50, size[0])))
    without = nmse_db(unfold.recover(A[:, 2:], y).x, x[:, 2:])
    A[:, :2] *= strength
    result = unfold.recover(A, y)
    assert nmse_db(result.x, x) < without + 2 and np.isfinite(result.error).all()


def test_a_weak_column_that_is_used_keeps_its_entry():
    A, x, y, _ = sparse_problem(seed=SEED)
    x[:, 0], A[:, 0] = 1e8, 1e-8 * A[:, 0]
    found = unfold.recover(A, x @ A.T + 0.01 * normal(np.random.default_rng(0), y.shape)).x
    np.testing.assert_allclose(found[:, 0], 1e8, rtol=0.05)


@pytest.mark.parametrize("kept", [128, 192])
def test_a_real_signal_with_missing_samples_beats_the_lasso(kept):
    basis, ecg, own, lasso = wavelets(256), pywt.data.ecg().reshape(4, 256) * 1.0, [], []
    for seed in range(4):
        rows = np.random.default_rng([SEED, seed]).permutation(256)[:kept]
        own.extend(errors(unfold.recover(basis[rows], ecg[:, rows]).x @ basis.T, ecg))
        fit = Lasso(1 / kept, fit_intercept=False, tol=1e-3, max_iter=10**4).fit(basis[rows], ecg[:, rows].T)
        lasso.extend(errors(fit.coef_ @ basis.T, ecg))
    assert np.mean(own) < 10**0.1 * np.mean(lasso) and np.median(own) < np.median(lasso) / 2 and max(own) < 1


T = np.linspace(0, 1.5, 20)
EXACT = {
    "t and its square": (np.c_[T, T**2], [1, 0]),
    "a cubic": (np.vander(T, 4, True), [1, 0, 3, 0]),
    "steps": (np.tril(np.ones((128, 128))), np.bincount([10, 40, 41, 90], [4, -5, 3, -2], 128)),
    "one live column": (np.c_[np.cos(9 * T), 0 * T], [1, 0]),
    "a blur": (blur(2)(None, 100, 100), np.bincount([10, 12, 70], [1, -1, 2], 100)),
}


@pytest.mark.parametrize("name", EXACT)
def test_a_problem_without_noise_is_solved_and_ok(name):
    A, x = EXACT[name]
    result = unfold.recover(A, A @ x)
    np.testing.assert_allclose(result.x, x, atol=1e-6)
    assert result.ok and result.status == "ok"


@pytest.mark.parametrize("A", [[[2.0]], np.eye(3), [[2.0, 1], [1, -3]]])
def test_a_tiny_square_system_is_solved_but_cannot_be_checked(A):
    x = np.array([1.0, -2, 3])[: len(A)]
    result = unfold.recover(A, A @ x)
    np.testing.assert_allclose(result.x, x, atol=1e-6)
    assert result.status == "uncertain" and unfold.recover(A, A @ x, noise_var=1e-6).ok


def test_a_small_regression_that_is_not_sparse_is_as_good_as_least_squares():
    rng = np.random.default_rng(SEED)
    A, x = rng.normal(size=(14, 12)), rng.normal(size=(40, 12))
    y = x @ A.T + 0.03 * rng.normal(size=(40, 14))
    assert nmse_db(unfold.recover(A, y).x, x) < nmse_db(np.linalg.lstsq(A, y.T)[0].T, x) + 1


def test_denoising_does_not_return_the_noise():
    rng = np.random.default_rng(SEED)
    x = rng.choice([-1.0, 1], (30, 100)) * (rng.random((30, 100)).argsort() < 5)
    assert errors(unfold.recover(np.eye(100), x + 0.1 * rng.normal(size=x.shape)).x, x).mean() < 0.2 / 3


@pytest.mark.parametrize("method", [None, "search", "uamp_sbl"])
@pytest.mark.parametrize(("is_complex", "per_vector", "snapshots"), [(0, 0, None), (1, 1, 2), (1, 0, 2), (0, 1, None)])
def test_an_intercept_of_any_size_changes_nothing_else(method, is_complex, per_vector, snapshots, device):
    A, x, y, _ = sparse_problem(count=3, is_complex=is_complex, per_vector=per_vector, snapshots=snapshots)
    offsets = 1e6 * normal(np.random.default_rng(0), y.shape[:-1], is_complex)
    options = {"intercept": True, "joint": bool(snapshots), "device": device}
    plain, moved = (unfold.recover(A, y + offset[..., None], method, **options) for offset in (0 * offsets, offsets))
    assert nmse_db(moved.x, x) < -25
    np.testing.assert_allclose(moved.x, plain.x, atol=1e-5)
    np.testing.assert_allclose(moved.intercept, offsets, atol=0.02)


def test_a_constant_column_yields_to_the_intercept():
    rng = np.random.default_rng(SEED)
    A = np.c_[np.full(50, 0.1), 100 + rng.normal(size=(50, 5))].astype("f4")
    result = unfold.recover(A, 7 + 2 * A[:, 3] + 0.01 * rng.normal(size=50), intercept=True)
    np.testing.assert_allclose(result.x, [0, 0, 0, 2, 0, 0], atol=0.01)
    assert result.ok and result.intercept == pytest.approx(7, abs=1)


def test_many_strong_entries_hide_no_weak_ones():
    rng = np.random.default_rng(SEED)
    A, rank = rng.normal(size=(150, 250)) / 150**0.5, rng.random((100, 250)).argsort()
    x = rng.choice([-1.0, 1], rank.shape) * np.where(rank < 20, 1000, rank < 35)
    found = unfold.recover(A, x @ A.T + 0.01 * rng.normal(size=(100, 150))).x
    assert nmse_db(found[rank >= 20], x[rank >= 20]) < -33


@pytest.mark.parametrize(("M", "N", "count", "snapshots"), [(32, 100, 24, 64), (150, 250, 105, 8), (200, 250, 125, 1)])
def test_the_search_finds_supports_that_fill_most_rows(M, N, count, snapshots):
    rng = np.random.default_rng(SEED)
    A, x = rng.normal(size=(M, N)), np.zeros((3, snapshots, N))
    A[:, 1] = A[:, 0] + 0.05 * A[:, 1]  # which is enough to fail the self-test
    x[..., 2 : 2 + count] = rng.normal(size=(3, snapshots, count))
    result = unfold.recover(A, x @ A.T + 0.03 * rng.normal(size=(3, snapshots, M)), joint=True)
    assert nmse_db(result.x, x) < -35 and result.ok.all()


@pytest.mark.parametrize("M", [10, 40])
def test_an_empty_matrix_in_a_batch_gives_zeros(M):
    A, _, y, _ = sparse_problem(M, count=2, per_vector=True)
    A[1] = 0
    result = unfold.recover(A, y)
    assert all(not np.any(part[1]) for part in (result.x, result.x_var, result.noise_var, result.nonzero))
