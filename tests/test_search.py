"""The search over supports, against enumeration and plain linear algebra."""

import itertools

import numpy as np
import pytest
import torch
from hard_cases import draw
from scipy.special import gammaln, softmax
from support import nmse_db, normal, sparse_problem

import unfold
from unfold.kernels.numba_tools import kernel
from unfold.kernels.support import TOTALS, Support, add, rebuild, remove
from unfold.recovery import search


@kernel(foreign=(unfold.kernels.support,))
def walk(Phi, gram, correlations, totals, ridge, moves):
    """Each move names a slot, which is emptied, and the column that it then takes, or -1."""
    (L, N), K = correlations.shape, 5
    room = np.zeros((L + K, N), Phi.dtype), np.zeros(N), np.full(K, -1), np.full(N, -1), np.zeros(N, Phi.dtype)
    state = Support(N, Phi, gram, correlations, np.full(K, -1), totals[0], *room)
    rebuild(state, state.slots, ridge)
    for slot, j in moves:
        if state.slots[slot] >= 0:
            remove(state, slot)
        if j >= 0:
            add(state, slot, j)
    return state.slots, state.table[:L], state.diagonal


@pytest.mark.parametrize("stored", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_pivots_keep_the_posterior_of_their_support(stored, seed):
    rng = np.random.default_rng(seed)
    Phi, y, ridge = normal(rng, (9, 14), True), normal(rng, (2, 9), True), 0.05
    Phi /= np.linalg.norm(Phi, axis=0)
    gram, totals = Phi.conj().T @ Phi, np.zeros(1, TOTALS)
    totals["energy"] = np.sum(abs(y) ** 2)
    moves = np.c_[rng.integers(5, size=200), rng.integers(-1, 14, size=200)]
    slots, rows, diagonal = walk(Phi, gram if stored else gram[:0], y.conj() @ Phi, totals, ridge, moves)

    S = slots[slots >= 0]
    H = gram[np.ix_(S, S)] + ridge * np.eye(len(S))
    mean = np.linalg.solve(H, Phi[:, S].conj().T @ y.T)
    assert len(S) and set(S) == set(np.flatnonzero(diagonal < 0))
    np.testing.assert_allclose(rows[:, S].conj(), mean.T, atol=1e-9)
    np.testing.assert_allclose(-diagonal[S], np.linalg.inv(H).diagonal().real, atol=1e-9)
    np.testing.assert_allclose(totals["log_det"], np.linalg.slogdet(H)[1], atol=1e-9)
    np.testing.assert_allclose(totals["residual"], totals["energy"] - np.vdot(mean, H @ mean).real, atol=1e-9)


def enumerated(A, y, noise_var):
    """Each entry's probability under N(0, 1) amplitudes and the search's prior on the support, up to four non-zeros."""
    (M, N), zeros = A.shape, 6 * A.shape[1] / len(A) - 2
    supports = np.array([np.isin(range(N), S) for k in range(5) for S in itertools.combinations(range(N), k)])
    covariances, k = (A * supports[:, None]) @ A.T + noise_var * np.eye(M), supports.sum(1)
    misfits = np.einsum("vm,smn,vn->vs", y, np.linalg.inv(covariances), y, optimize=True)
    prior = gammaln(k + 1) + gammaln(N - k + 1 + zeros)
    return softmax(prior - (np.linalg.slogdet(covariances)[1] + misfits) / 2, axis=1) @ supports


def test_the_probabilities_are_near_those_of_all_supports():
    A, _, y, noise_var = sparse_problem(12, 20, count=60, snr_db=15)
    A = A / np.linalg.norm(A, axis=0)
    exact = enumerated(A, y, noise_var)
    found = unfold.recover(A, y, "search", noise_var=noise_var, iterations=30).nonzero
    open_question = (exact > 0.1) & (exact < 0.9)
    assert open_question.sum() > 30 and abs(found - exact)[open_question].mean() < 0.1


@pytest.mark.parametrize(("is_complex", "per_vector", "snapshots"), [(0, 0, 1), (1, 0, 3), (0, 1, 2), (1, 1, 1)])
@pytest.mark.parametrize("told", [False, True])
def test_it_serves_every_kind_of_problem(is_complex, per_vector, snapshots, told, device):
    A, x, y, noise_var = sparse_problem(count=6, is_complex=is_complex, per_vector=per_vector, snapshots=snapshots)
    y = torch.tensor(y, device=device).to(torch.complex64 if is_complex else torch.float32)
    result = unfold.recover(A, y, "search", joint=True, noise_var=noise_var if told else None)
    assert result.x.device == y.device and result.x.dtype == y.dtype and result.ok.all()
    assert nmse_db(result.x.cpu(), x) < -30
    assert result.noise_var.mean().item() == pytest.approx(noise_var, rel=1e-5 if told else 0.25)
    assert (unfold.recover(A, y, "search", joint=True, iterations=3).iterations == 3).all()


@pytest.mark.parametrize("name", ["blur2dec", "10x20", "wavelet_mask"])
def test_an_answer_depends_on_no_batch_thread_or_device(name, device, monkeypatch):
    A, _, y, _ = (np.float32(part) for part in draw(name, 11, 24))
    whole = unfold.recover(A, y)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr("unfold.kernels.threads.THREAD_WORK", 1)
    backwards, alone = unfold.recover(A, y[::-1], device=device), unfold.recover(A, y[5], device=device)
    for field in ("x", "nonzero", "error"):
        np.testing.assert_allclose(getattr(backwards, field)[::-1], getattr(whole, field), rtol=1e-4, atol=1e-6)
        np.testing.assert_allclose(getattr(alone, field), getattr(whole, field)[5], rtol=1e-4, atol=1e-6)


def test_matrices_of_different_kinds_and_ranks_share_a_batch():
    A, x, _, _ = sparse_problem(48, 64, count=4, per_vector=True)
    A[1], A[2, 20:] = np.exp(-((np.arange(48)[:, None] * 4 / 3 - np.arange(64)) ** 2) / 4), 0
    y = (A @ x[..., None])[..., 0] + 1e-3 * np.random.default_rng(0).normal(size=(4, 48))
    result = unfold.recover(A, y)
    assert nmse_db(result.x[:2], x[:2]) < -35
    for v in range(4):
        np.testing.assert_allclose(unfold.recover(A[v], y[v]).x, result.x[v], atol=1e-7)


def test_a_search_that_would_take_too_long_is_not_ok(monkeypatch):
    A, _, y, _ = draw("blur2", 11, 3)
    monkeypatch.setattr(search, "BUDGET", 1e5)
    result = unfold.recover(A, y)
    assert np.isfinite(result.x).all() and (result.status == "unsettled").all()


def test_a_very_wide_matrix_needs_no_gram_matrix():
    rng = np.random.default_rng(0)
    A = rng.normal(size=(30, 100_000))
    result = unfold.recover(A, 2 * A[:, 7] - A[:, 99_000], "search", iterations=2)
    np.testing.assert_allclose(result.x[[7, 99_000]], [2, -1], atol=1e-6)
