import itertools

import numpy as np
import pytest
import torch
from support import QUICK, small_problem

import unfold


def draw(problem, count=4000, stream="test"):
    return next(problem.batches(stream, count, count))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("bernoulli_gaussian", {"kappa": 100}),
        ("bernoulli_gaussian", {"complex": True, "snapshots": 3}),
        ("bernoulli_gaussian", {"m": 20, "n": 30, "redraw": True}),
        ("bernoulli_gaussian", {"dictionary": "dct", "oversampling": 2}),
        ("bernoulli_gaussian", {"prior": unfold.discrete([0, 1], [0.5, 0.5]), "A": np.ones((3, 9)) + np.eye(3, 9)}),
        ("bernoulli_gaussian", {"m": 10, "n": 14, "exact_count": True}),
        ("bernoulli_gaussian", {"prior": unfold.ternary(0.3), "exact_count": True}),
        ("mmwave", {"shape": [4, 8], "m": 16}),
        ("ternary", {}),
        ("activity", {}),
        ("doa", {}),
    ],
)
def test_the_snr_is_signal_energy_over_noise_energy(name, changes):
    batch = draw(unfold.Problem(name, snr_db=13, **changes))
    clean = batch.signal @ batch.true_A.mT
    snr = clean.abs().square().sum() / (batch.measurement.y - clean).abs().square().sum()
    assert 10 * snr.log10().item() == pytest.approx(13, abs=0.2)


def test_generated_matrices_have_the_stated_norm_condition_and_error():
    problem = unfold.Problem(kappa=100, mismatch=0.041)
    assert problem.true_A.square().sum().item() == pytest.approx(250, rel=1e-5)
    assert torch.linalg.cond(problem.true_A).item() == pytest.approx(100, rel=1e-3)
    assert ((problem.A - problem.true_A).norm() / problem.true_A.norm()).item() == pytest.approx(0.041, rel=0.02)
    batch = draw(problem, 2)
    assert torch.equal(batch.measurement.A[0], problem.A) and torch.equal(batch.true_A[0], problem.true_A)


def test_a_redrawn_mismatch_differs_between_batches():
    first, second = small_problem(mismatch=0.1, mismatch_redraw=True).batches("test", 4, 2)
    assert torch.equal(first.true_A, second.true_A) and not torch.equal(first.measurement.A, second.measurement.A)


def test_the_ternary_problem_is_its_papers():
    batch = draw(unfold.Problem("ternary", redraw=True), 200)
    assert (batch.x.abs().sum(-1) == 5).all() and set(batch.x.unique().tolist()) == {-1, 0, 1}
    norms = batch.true_A.norm(dim=1).sort().values.mean(0)
    assert (norms[9] / norms[-10]).item() == pytest.approx(0.2**0.82, rel=0.1)


def test_sources_keep_their_distance():
    places = draw(unfold.Problem("doa"), 500).x[:, 0].nonzero()[:, 1].view(-1, 3) - 90
    assert places.diff().min() == 4 and places.min() == -60 and places.max() == 60


def test_streams_are_repeatable_and_apart():
    problem = small_problem()
    ys = [draw(problem, 5, stream).measurement.y for stream in ("train", "validation", "test", "test")]
    assert torch.equal(ys[2], ys[3]) and not any(torch.equal(a, b) for a, b in itertools.combinations(ys[:3], 2))


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_examples_are_split_along_any_axis(axis):
    examples = np.arange(1.0, 31)[:, None, None] * np.ones((30, 4, 5))
    np.save("X.npy", np.moveaxis(examples, 0, axis))
    problem = small_problem(signal_file="X.npy", test_examples=6, validation_examples=4)
    assert problem.facts.shape == (4, 5)
    seen = {
        stream: set(draw(problem, 500, stream).signal.flatten().tolist()) for stream in ("train", "validation", "test")
    }
    assert seen == {"train": set(range(1, 21)), "validation": set(range(21, 25)), "test": set(range(25, 31))}


def test_an_ambiguous_axis_is_named():
    with pytest.raises(unfold.InputError, match="signal_axis"):
        small_problem(signals=np.ones((20, 20)))
    assert small_problem(n=7, signals=np.ones((7, 20)), signal_axis=1).facts.N == 7


def test_complex_data_are_never_made_real():
    assert small_problem(signals=1j * np.ones((9, 20))).facts.is_complex
    assert draw(unfold.Problem(A=1j * np.ones((4, 6))), 2).measurement.y.is_complex()
    with pytest.raises(unfold.InputError, match="complex=True"):
        small_problem(signals=lambda count, generator: 1j * torch.ones(count, 20))


def test_a_python_generator_is_used_without_gaps_or_repeats():
    problem = small_problem(signals=(np.arange(k, k + 7.0)[:, None] * np.ones(20) for k in itertools.count(0, 7)))
    values = torch.cat([draw(problem, 10).signal[:, 0, 0] for _ in range(3)])
    assert (values.diff() == 1).all()


@pytest.mark.parametrize("name", ["dft", "dct", "steering"])
def test_the_solvers_see_matrix_times_dictionary(name):
    problem = small_problem(shape=[4, 5], dictionary=name, oversampling=2, snr_db=float("inf"))
    batch, D = draw(problem, 3), torch.kron(*problem.dictionary.factors)
    torch.testing.assert_close(batch.signal, batch.x @ D.mT)
    torch.testing.assert_close(batch.measurement.y, batch.x @ batch.measurement.A.mT)


def test_an_own_prior_sets_the_exact_count():
    assert (draw(unfold.Problem(n=20, prior=unfold.ternary(0.3), exact_count=True), 9).x.abs().sum(-1) == 6).all()


@pytest.mark.parametrize("changes", [{"kappa": 10}, {"m": 5}, {"n": 7}, {"power_profile": 0.5}, {"redraw": True}])
def test_settings_that_an_own_matrix_would_ignore_are_refused(changes):
    np.save("A.npy", np.eye(4, 6))
    for matrix in ({"A": np.eye(4, 6)}, {"matrix_file": "A.npy"}):
        with pytest.raises(unfold.InputError, match=f"problem.{next(iter(changes))}"):
            unfold.Problem(**matrix, **changes)
        with pytest.raises(unfold.InputError, match="matrix|signal"):
            unfold.Problem("ternary", m=4, n=6, **matrix).changed(**changes)


def test_the_mixture_is_a_problem_like_the_others():
    batches = list(unfold.Problem("mixture", seed=1, m=20, n=40).batches("test", 40, 8))
    assert len({batch.true_A.shape for batch in batches}) > 2
    for own in ({"A": np.eye(4)}, {"D": np.eye(4)}, {"signals": np.eye(9)}, {"prior": unfold.ternary(0.1)}):
        with pytest.raises(unfold.InputError, match=f"mixture .* takes no {next(iter(own))}"):
            unfold.Problem("mixture", **own)


def test_a_dictionary_is_copied_from_wherever_it_is(device):
    D = torch.eye(20, device=device, requires_grad=True)
    problem = small_problem(D=D, A=torch.ones(12, 20, device=device))
    with torch.no_grad():
        D.zero_()
    for each in (problem, problem.changed(snr_db=5)):
        batch = draw(each, 9)
        assert torch.equal(batch.signal, batch.x) and not batch.signal.requires_grad


def test_numpy_numbers_are_settings_like_any_other():
    problem = unfold.Problem(seed=np.int64(1), m=np.int32(12), shape=np.array([4, 5]), snr_db=np.float32(10))
    unfold.train("vamp_sbl", problem, layers=np.int64(2), hidden=np.int64(2), out="run", **QUICK)
    assert unfold.load("run")(torch.ones(12), layers=np.int64(1)).shape == (4, 5)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"m": 12.5}, "m"),
        ({"seed": 0.5}, "seed"),
        ({"prior": "ternary"}, "prior"),
        ({"signals": np.tri(9, 20)[::-1] - np.eye(1, 20)}, "test examples are all zeros"),
    ],
)
def test_a_bad_problem_is_named(changes, cause):
    with pytest.raises(unfold.InputError, match=cause):
        small_problem(**changes)
