"""The layers against plain NumPy versions of the papers' algorithms."""

import numpy as np
import pytest
import torch
from reference import sbl, vampire
from support import nmse_db, sparse_problem

import unfold

TERNARY = {"prior": unfold.ternary(0.05), "noise_var": 10**-1.7}


def ternary_trials(count, noise_var=10**-1.7):
    problem = unfold.Problem("ternary", redraw=True, noise_var=noise_var)
    batch = next(problem.batches("test", count, count))
    return [part.double().numpy() for part in (batch.true_A, batch.x[:, 0], batch.measurement.y[:, 0])]


@pytest.mark.parametrize("method", ["amp_sbl", "em_sbl", "save_sbl", "uamp_sbl"])
@pytest.mark.parametrize("size", [(150, 250), (60, 40)])
def test_sbl_solvers_match(method, size, device):
    A, _, y, _ = sparse_problem(*size, count=2, snr_db=20)
    expected = np.stack([getattr(sbl, method)(A, vector, 40) for vector in y], 1)
    for iterations in (1, 2, 40):
        result = unfold.recover(A, y, method, start="paper", iterations=iterations, device=device)
        np.testing.assert_allclose(result.x, expected[iterations - 1], atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("method", "options", "reference"),
    [
        ("vamp", {"normalise": False}, vampire.vamp),
        ("ep", {}, vampire.ep),
        ("vampire", {}, vampire.vampire),
        *(
            ("seq_vampire", {"schedule": name}, lambda *given, name=name: vampire.sequential_vampire(*given, name))
            for name in ("natural", "ascending", "descending")
        ),
    ],
)
def test_vampire_solvers_match(method, options, reference, device):
    A, _, y = ternary_trials(4)
    expected = np.stack([reference(*trial, 10**-1.7, 0.05, 6) for trial in zip(y, A)], 1)
    for iterations in (1, 2, 6):
        result = unfold.recover(A, y, method, iterations=iterations, device=device, **TERNARY, **options)
        np.testing.assert_allclose(result.x, expected[iterations - 1], atol=1e-4, rtol=0)


@pytest.mark.parametrize("method", ["vampire", "seq_vampire"])
@pytest.mark.parametrize("db", [10, 17, 40, 50, 60])
def test_single_precision_makes_the_same_decisions(method, db, device):
    A, _, y = ternary_trials(40, 10 ** (-db / 10))
    options = TERNARY | {"noise_var": 10 ** (-db / 10), "iterations": 5, "device": device}
    single, double = (unfold.recover(A.astype(t), y.astype(t), method, **options).x for t in ("f4", "f8"))
    assert np.array_equal(vampire.quantize(single, 5), vampire.quantize(double, 5))


def test_the_estimate_can_be_read_inside_a_pass():
    A, _, y = ternary_trials(3)
    options = TERNARY | {"method": "seq_vampire", "schedule": "natural"}
    one, two = (unfold.recover(A, y, iterations=k, **options).x for k in (1, 2))
    between = unfold.recover(A, y, inner_iterations=130, **options).x
    np.testing.assert_allclose(between, np.hstack([two[:, :30], one[:, 30:]]), atol=1e-12)


@pytest.mark.parametrize(
    "options",
    [
        *({"schedule": name} for name in ("random", "minv", "maxv", "rv", "minv+maxv", "rv+minv")),
        *({"subset": 25, "choice": choice} for choice in ("highest", "draw", "counter_low", "counter_high")),
    ],
)
def test_every_schedule_finds_the_symbols_whatever_the_batch(options):
    A, x, y = ternary_trials(4, 1e-3)
    options = TERNARY | options | {"noise_var": 1e-3}
    result = unfold.recover(A, y, "seq_vampire", **options)
    assert np.mean(vampire.quantize(result.x, 5) != x) <= 0.005
    np.testing.assert_allclose(unfold.recover(A[2], y[2], "seq_vampire", **options).x, result.x[2], atol=1e-6)


@pytest.mark.parametrize("method", ["ista", "fista"])
def test_lasso_solvers_meet_the_optimality_conditions(method):
    A, _, y, _ = sparse_problem(count=3)
    A = 3 * A
    x = unfold.recover(A, y, method, penalty=0.2).x
    gradient = (y - x @ A.T) @ A
    np.testing.assert_allclose(gradient[x != 0], 0.2 * np.sign(x[x != 0]), atol=2e-3)
    assert np.abs(gradient).max() < 0.202


def test_omp_is_least_squares_on_a_greedy_support():
    A, _, y, _ = sparse_problem(count=1, is_complex=True)
    support, residual = [], y[0]
    for _ in range(7):
        support.append(np.argmax(np.abs(A.conj().T @ residual) / np.linalg.norm(A, axis=0)))
        values = np.linalg.lstsq(A[:, support], y[0])[0]
        residual = y[0] - A[:, support] @ values
    x = unfold.recover(A, y[0], "omp", iterations=7).x
    assert set(np.flatnonzero(x)) == set(support)
    np.testing.assert_allclose(x[support], values, atol=1e-10)


def test_lmmse_is_the_closed_form():
    A, _, y, noise_var = sparse_problem()
    expected = y @ np.linalg.solve(A @ A.T + noise_var / 0.1 * np.eye(len(A)), A)
    result = unfold.recover(A, y, "lmmse", prior=unfold.bernoulli_gaussian(0.1), noise_var=noise_var)
    np.testing.assert_allclose(result.x, expected, atol=1e-9)


def test_amp_sbl_diverges_on_an_ill_conditioned_matrix_and_says_so():
    batch = next(unfold.Problem(kappa=100).batches("test", 4, 4))
    result = unfold.recover(batch.true_A[0], batch.measurement.y[:, 0], "amp_sbl")
    assert not result.ok.any() and torch.isfinite(result.x).all()


def test_mackay_beats_em_in_few_iterations():
    A, x, y, _ = sparse_problem(snr_db=20)
    mackay, em = (nmse_db(unfold.recover(A, y, method, iterations=5).x, x) for method in ("mackay_sbl", "em_sbl"))
    assert mackay < em - 5
