"""`unfold.recover` with no options."""

import numpy as np
import pytest
import scipy.sparse
import torch
from hard_cases import draw
from support import nmse_db, sparse_problem

import unfold
from unfold.settings.paths import PRETRAINED

SEED = 11


@pytest.mark.parametrize("changes", [{}, {"kappa": 100}, {"snr_db": 0}, {"snr_db": 40}, {"complex": True}])
def test_it_is_close_to_vamp_told_the_prior_and_the_noise(changes, device):
    problem = unfold.Problem(seed=SEED, **changes)
    batch = next(problem.batches("test", 200, 200))
    y, x = batch.measurement.y[:, 0], batch.signal[:, 0].numpy()
    told = {"prior": problem.facts.prior, "noise_var": problem.facts.noise_var, "step": 0.8}
    matched = nmse_db(unfold.recover(problem.A, y, "vamp", **told).x, x)
    assert nmse_db(unfold.recover(problem.A, y, device=device).x, x) < matched + (1 if "kappa" in changes else 0.6)


@pytest.mark.parametrize(
    "name",
    ["mean5", "bern01", "col40", "col40inv", "zerocol", "duprows", "dup_same_y", "ar.9", "blur1", "tall500x50"]
    + ["tall_dense", "50x1000", "dyn60@70dB", "powerlaw", "single", "noiseless", "snr5", "row40", "outliers"],
)
def test_hard_problems_are_within_a_decibel_of_omp_and_uamp_sbl(name, device):
    A, x, y, noise_var = draw(name, SEED, 24)
    rivals = (
        unfold.recover(A, y, "omp", noise_var=noise_var),
        unfold.recover(A, y, "uamp_sbl", start="columns", iterations=100),
    )
    best = max(-80, min(nmse_db(rival.x, x) for rival in rivals))
    assert nmse_db(unfold.recover(A.astype("f4"), y.astype("f4"), device=device).x, x) < best + 1


def test_signal_taken_for_noise_gets_a_second_try(device):
    """Just below the phase transition, the fast layers alone settle on a few wrong answers."""
    A, x, y, _ = sparse_problem(40, 140, count=100, snr_db=40, seed=SEED)
    answers = (unfold.recover(A, y, iterations=iterations, device=device).x for iterations in (40, None))
    alone, whole = (np.sum(np.sum((answer - x) ** 2, 1) > 0.01 * np.sum(x**2, 1)) for answer in answers)
    assert whole <= 0.7 * alone


def test_noise_alone_gives_almost_nothing():
    A, _, y, _ = draw("noiseonly", SEED, 50)
    assert np.sum(unfold.recover(A, y).x ** 2) < 10**-1.5 * np.sum(y**2)


def test_ok_tells_unsolvable_problems_from_ordinary_ones():
    ordinary, unsolvable = (draw(name, SEED, 40) for name in ("iid", "act.45"))
    assert unfold.recover(ordinary.A, ordinary.y).ok.all()
    assert unfold.recover(unsolvable.A, unsolvable.y).ok.mean() < 0.2


def test_the_variances_and_the_noise_level_are_calibrated():
    A, x, y, noise_var = sparse_problem(150, 250, count=100, snr_db=20)
    result = unfold.recover(7 * A, 3 * y)
    assert result.x_var.sum() / np.sum((result.x - 3 / 7 * x) ** 2) == pytest.approx(1, abs=0.35)
    assert result.noise_var.mean() == pytest.approx(9 * noise_var, rel=0.25)


def test_a_known_noise_variance_is_used():
    A, x, y, noise_var = sparse_problem(count=2)
    result = unfold.recover(A, y, noise_var=[noise_var, 1e4 * noise_var])
    np.testing.assert_allclose(result.noise_var, [noise_var, 1e4 * noise_var], rtol=1e-6)
    assert nmse_db(result.x[0], x[0]) < -25 and nmse_db(result.x[1], x[1]) > -10


def test_a_large_batch_agrees_with_a_small_one():
    """The large one is cut into chunks and takes the fused kernel."""
    A, _, y, _ = sparse_problem(count=12_000)
    A, y = A.astype("f4"), y.astype("f4")
    many, few = unfold.recover(A, y), unfold.recover(A, y[-50:])
    assert nmse_db(many.x[-50:], few.x) < -60 and np.array_equal(many.ok[-50:], few.ok)


def test_the_svd_is_kept_for_the_same_matrix_only(monkeypatch):
    calls, eigh = [], torch.linalg.eigh
    monkeypatch.setattr(torch.linalg, "eigh", lambda gram: calls.append(1) or eigh(gram))
    A, x, y, _ = sparse_problem(seed=SEED)
    unfold.recover(A, y), unfold.recover(A.copy(), y)
    assert len(calls) == 1
    A *= -1  # in place
    assert nmse_db(unfold.recover(A, y).x, -x) < -25


@pytest.mark.parametrize(
    "form",
    [np.asfortranarray, scipy.sparse.csr_array, torch.tensor, np.ndarray.tolist]
    + [lambda A, kind=kind: A.astype(kind) for kind in (bool, "u1", ">f8", "f2")]
    + [lambda A: A[::-1].copy()[::-1], lambda A: np.broadcast_to(A, A.shape)],
)
def test_every_form_of_a_matrix_gives_the_same_answer(form):
    _, x, _, _ = sparse_problem()
    A = 1.0 * (np.random.default_rng(0).random((40, 64)) < 0.5)
    y = x @ A.T
    np.testing.assert_allclose(unfold.recover(form(A), y).x, x, atol=1e-4)


def test_the_result_follows_y(device):
    A, _, y, _ = sparse_problem(count=6, per_vector=True)
    y = torch.tensor(y, dtype=torch.float32, device=device).view(2, 3, 40)
    result = unfold.recover(A.reshape(2, 3, 40, 64), y)
    assert (result.x.shape, result.x.dtype, result.x.device) == ((2, 3, 64), torch.float32, y.device)
    broadcast = unfold.recover(A[:2, None], y)
    torch.testing.assert_close(broadcast.x[0, 0], result.x[0, 0], atol=1e-3, rtol=0)
    assert unfold.recover(A[0], y[0, 0]).ok.shape == () and unfold.recover(A[0], y[:0]).x.shape == (0, 3, 64)


def test_a_real_y_with_a_complex_matrix_stays_complex():
    assert unfold.recover(sparse_problem(is_complex=True)[0], np.ones(40)).x.imag.any()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"y": np.ones((40, 3))}, "transpose"),
        ({"y": np.full(40, np.inf)}, "y contains NaN"),
        ({"y": [[1, 2], [3]]}, "rectangular"),
        ({"y": "y.npy"}, "array of numbers"),
        ({"A": np.full((40, 64), np.nan)}, "A contains NaN"),
        ({"A": np.ones(40)}, r"A must be \(M, N\)"),
        ({"A": np.zeros((40, 64))}, "all zeros"),
        ({"A": np.ones((3, 40, 64))}, "must match"),
        ({"iterations": 0}, "iterations"),
        ({"noise_var": -1}, "noise_var"),
        ({"intercept": 3.5}, "True or False"),
        ({"intercept": True, "A": np.ones((40, 64))}, "constant"),
        ({"intercept": True, "A": np.ones((1, 3)), "y": [1]}, "two measurements"),
        ({"method": "search", "start": "data"}, "no option start"),
        ({"method": "sbl"}, "unknown method 'sbl'"),
        ({"method": "vampire"}, "needs a prior"),
        ({"method": "vampire", "prior": "ternary"}, "prior of vampire"),
        ({"method": "vamp", "normalise": "no"}, "normalise"),
        ({"method": "ista", "penalty": "0.1"}, "penalty"),
        ({"method": "fista"}, "needs noise_var"),
        ({"method": "amp_sbl", "strat": "paper"}, "no option 'strat'"),
        ({"prior": unfold.ternary(0.1)}, "named method"),
        ({"device": "cuda:99"}, "not available"),
        ({"A": torch.ones(1).expand(10**5, 10**6), "y": np.ones(10**5), "method": "em_sbl"}, "GB"),
        ({"A": torch.ones(1).expand(10**5, 10**6), "y": np.ones(10**5)}, "GB"),
    ],
)
def test_bad_input_is_named(changes, cause):
    A, _, y, _ = sparse_problem()
    with pytest.raises(unfold.InputError, match=cause):
        unfold.recover(**{"A": A, "y": y} | changes)


def test_the_pretrained_weights_are_small():
    assert 0 < sum(path.stat().st_size for path in PRETRAINED.iterdir()) < 10**6
