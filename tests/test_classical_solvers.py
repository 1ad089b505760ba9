"""The named solvers away from their papers' settings: at high SNRs, in single precision, and on awkward shapes."""

import numpy as np
import pytest
import torch
from support import ROOT, nmse_db, normal, sparse_problem

import unfold
from unfold.layers.parts import gaussian

PRIOR = unfold.bernoulli_gaussian(0.1)
SITE_METHODS = ["ep", "vampire", "seq_vampire"]
EXACT_METHODS = ["em_sbl", "mackay_sbl", *SITE_METHODS]


def told(method, noise_var):
    return {"prior": PRIOR, "noise_var": noise_var} if method in SITE_METHODS else {}


def random_supports(M, N, count, snr_db, is_complex=False, kappa=None):
    """As `sparse_problem`, with each entry non-zero on its own: the crowded vectors are the hard ones."""
    rng = np.random.default_rng(7)
    A = normal(rng, (M, N), is_complex) / M**0.5
    if kappa:
        U, _, V = np.linalg.svd(A, full_matrices=False)
        A = U * np.geomspace(1, 1 / kappa, len(V)) @ V
        A *= N**0.5 / np.linalg.norm(A)
    x = normal(rng, (count, N), is_complex) * (rng.random((count, N)) < 0.1)
    noise_var = 0.1 * N / M * 10 ** (-snr_db / 10)
    return A, x, x @ A.T + noise_var**0.5 * normal(rng, (count, M), is_complex), noise_var


@pytest.mark.parametrize(("M", "N", "kept"), [(50, 100, 100), (20, 60, 30)])
def test_em_sbl_does_not_take_its_slow_start_for_the_end(M, N, kept):
    A, x, _, _ = sparse_problem(M, N, count=10)
    x[:, kept:] = 0
    assert nmse_db(unfold.recover(A, x @ A.T, "em_sbl").x, x) < -30


@pytest.mark.parametrize("method", ["mackay_sbl", "network"])
def test_exact_sbl_holds_a_high_snr_in_single_precision(method, device):
    A, x, y, _ = sparse_problem(150, 250, count=3, snr_db=60)
    method = unfold.load(ROOT / "checkpoints/pretrained/exact_sbl.ckpt") if method == "network" else method
    result = unfold.recover(A.astype("f4"), y.astype("f4"), method, device=device)
    assert result.x.dtype == np.float32 and nmse_db(result.x, x) < -50


@pytest.mark.parametrize("method", SITE_METHODS)
@pytest.mark.parametrize(("snr_db", "is_complex"), [(30, False), (50, False), (50, True)])
def test_gaussian_non_zeros_do_not_lock_in(method, snr_db, is_complex, device):
    A, x, y, noise_var = random_supports(50, 100, 60 if is_complex else 200, snr_db, is_complex)
    result = unfold.recover(A, y, method, device=device, **told(method, noise_var))
    assert nmse_db(result.x, x) < -snr_db - 4  # the support oracle is 6 dB below the noise


@pytest.mark.parametrize("method", SITE_METHODS)
def test_a_prior_that_is_far_too_narrow_does_not_blow_x_up(method):
    A, x, y, noise_var = sparse_problem()
    assert nmse_db(unfold.recover(A, 30 * y, method, **told(method, 900 * noise_var)).x, 30 * x) < -2


def test_the_printed_crossover_is_the_default_for_symbols_and_otherwise_an_option():
    A, x, y, noise_var = random_supports(50, 100, 100, 50)
    for prior, same in ((unfold.ternary(0.1), True), (PRIOR, False)):
        options = {"method": "seq_vampire", "prior": prior, "noise_var": noise_var, "iterations": 3}
        printed = unfold.recover(A, y, crossover="vampire", **options).x
        assert np.array_equal(unfold.recover(A, y, **options).x, printed) == same
    with pytest.raises(unfold.InputError, match="crossover.*bounded"):
        unfold.recover(A, y, crossover="printed", **options)


@pytest.mark.parametrize("method", SITE_METHODS)
@pytest.mark.parametrize("snr_db", [60, np.inf])
def test_site_solvers_hold_an_ill_conditioned_matrix_in_single_precision(method, snr_db, device):
    A, x, y, noise_var = random_supports(50, 100, 6, snr_db, kappa=300)
    result = unfold.recover(A.astype("f4"), y.astype("f4"), method, device=device, **told(method, noise_var))
    assert nmse_db(result.x, x) < -50


def test_omp_is_not_blown_up_by_nearly_dependent_columns():
    """Pilots of a channel whose paths lie between its taps, so that y holds more than the noise beyond a few taps."""
    rng = np.random.default_rng(0)
    spectrum = np.exp(-2j * np.pi * np.arange(1024) / 1024 * rng.uniform(0, 50, (20, 6, 1)))
    channel, pilots = (rng.normal(size=(20, 6, 1)) * spectrum).sum(1), rng.choice(1024, 64, replace=False)
    A, y = np.fft.fft(np.eye(64), 1024).T[pilots], channel[:, pilots] + 0.2 * normal(rng, (20, 64), True)
    for options in ({"noise_var": 0.04}, {"noise_var": 0}, {"iterations": 60}):
        assert nmse_db(np.fft.fft(unfold.recover(A, y, "omp", **options).x, 1024), channel) < -6


def test_omp_still_finds_a_support_behind_nearly_dependent_columns():
    rng, places = np.random.default_rng(0), np.arange(100)
    A, x = np.exp(-((places[:, None] - places) ** 2) / 2), rng.normal(size=(200, 100)) * (rng.random((200, 100)) < 0.05)
    y = x @ A.T + 1e-6 * rng.normal(size=x.shape)
    assert nmse_db(unfold.recover(A, y, "omp", noise_var=1e-12).x, x) < -80


@pytest.mark.parametrize("options", [{"noise_var": 0}, {"noise_var": 1e-12}, {"penalty": 1e-6}])
@pytest.mark.parametrize("method", ["ista", "fista"])
def test_a_tiny_penalty_does_not_pass_off_least_squares_as_sparse(method, options):
    A, x, _, _ = sparse_problem(20, 30, count=2)
    result = unfold.recover(A, x @ A.T, method, **options)
    assert all(nmse_db(estimate, truth) < -40 for estimate, truth in zip(result.x[result.ok], x[result.ok]))
    assert result.ok.all() or method == "ista" or "penalty" in options


@pytest.mark.parametrize("method", EXACT_METHODS)
def test_a_tall_problem_costs_no_square_of_its_rows(method, device):
    A, x, y, noise_var = sparse_problem(200_000, 10, count=2, snr_db=0)
    result = unfold.recover(A, y, method, device=device, **told(method, noise_var))
    assert nmse_db(result.x, x) < -35 and result.ok.all()
    np.testing.assert_allclose(result.noise_var, noise_var, rtol=0.02)


@pytest.mark.parametrize("method", EXACT_METHODS)
@pytest.mark.parametrize(("is_complex", "per_vector", "snapshots"), [(False, False, None), (True, True, 2)])
def test_shortening_a_tall_problem_changes_nothing(method, is_complex, per_vector, snapshots, monkeypatch):
    A, _, y, noise_var = sparse_problem(50, 12, 3, 15, is_complex, per_vector, snapshots)
    A[..., 1], A[..., 2], A[..., 3] = 0, A[..., 4], 1e-7 * A[..., 3]
    options = told(method, noise_var) | {"iterations": 5, "joint": bool(snapshots)}
    options |= {"schedule": "natural"} if method == "seq_vampire" else {}  # equal columns tie in a sorted pass
    short = unfold.recover(A, y, method, **options)
    monkeypatch.setattr(gaussian, "TALL", 100)
    whole = unfold.recover(A, y, method, **options)
    for field in ("x", "x_var", "noise_var"):
        np.testing.assert_allclose(getattr(short, field), getattr(whole, field), rtol=1e-6, atol=1e-9)


def test_a_failed_factorisation_spoils_only_its_own_vector_and_visibly(device):
    A, _, y, _ = sparse_problem(count=2)
    A, y = torch.tensor(A, device=device)[None], torch.tensor(y, device=device)[:, None]
    site_var = A.new_ones(2, 1, 64)
    site_var[0, 0, 0] = -5
    for part in gaussian.project(A, site_var, A.new_full((1, 1, 1), 0.01), y):
        assert part[0].isnan().all() and part[1].isfinite().all()
