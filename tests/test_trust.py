"""What a result says of itself: `status`, `error` and `nonzero`."""

import numpy as np
import pytest
import scipy.io
import torch
from hard_cases import draw
from hard_problems import oracle_errors
from support import QUICK, command, sparse_problem

import unfold

SEED = 11


@pytest.mark.parametrize("name", ["snr5", "iid", "col20", "blur1", "30x50"])
def test_errors_and_probabilities_come_true(name):
    A, x, y, _ = draw(name, SEED, 100 if name == "blur1" else 300)
    result = unfold.recover(A, y)
    expected = np.sum(result.error * np.sum(result.x**2, 1))
    assert abs(10 * np.log10(expected / np.sum((result.x - x) ** 2))) < 1.5
    for low, high in ((0, 0.1), (0.1, 0.5), (0.5, 0.95), (0.95, 1)):
        chosen = (result.nonzero >= low) & (result.nonzero <= high)
        assert abs(result.nonzero[chosen].mean() - np.mean(x[chosen] != 0)) < 0.1


@pytest.mark.parametrize("name", ["act.45", "10x20", "blur2dec"])
def test_gross_errors_are_rarely_ok(name):
    problem = draw(name, SEED, 100 if name == "act.45" else 400)
    result = unfold.recover(problem.A, problem.y)
    errors = np.sum((result.x - problem.x) ** 2, 1)
    gross = (errors > 0.1 * np.sum(problem.x**2, 1)) & (errors > 10 * oracle_errors(problem))
    assert gross.any() and np.mean(gross & result.ok) <= 0.02 and (~result.ok[gross]).mean() >= 0.5


@pytest.mark.parametrize("problem", [{"snr_db": 10}, {"config": "activity"}, {"config": "doa"}])
def test_a_low_snr_alone_is_no_reason_for_distrust(problem):
    problem = unfold.Problem(**problem)
    y = next(problem.batches("test", 100, 100)).measurement.y
    assert unfold.recover(problem.A, y, joint=True).ok.float().mean() > 0.8


def test_the_error_is_in_the_users_units():
    A, _, y, _ = sparse_problem()
    result = unfold.recover(A * np.logspace(-1, 1, 64), 1e3 * y)
    np.testing.assert_allclose(result.error, result.x_var.sum(1) / np.sum(result.x**2, 1), rtol=1e-6)


def test_zeros_are_certain_and_noise_is_not():
    A, _, y, _ = draw("noiseonly", SEED, 3)
    y[0] = 0
    result = unfold.recover(A, y)
    assert result.status.tolist() == ["ok", "uncertain", "uncertain"] and result.error[0] == 0 < result.error[1]


def test_each_method_says_what_it_knows():
    A, x, y, noise_var = sparse_problem()
    omp = unfold.recover(A, y, "omp", noise_var=noise_var)
    assert omp.nonzero is None and omp.error is None and omp.intercept is None
    assert np.array_equal(omp.coefficients, omp.x)
    ep = unfold.recover(A, y, "ep", noise_var=noise_var, prior=unfold.bernoulli_gaussian(0.1))
    assert (ep.nonzero[abs(x) > 0.2] > 0.99).all() and ep.nonzero[x == 0].mean() < 0.02


@pytest.mark.parametrize("method", [None, "search", "omp", "lmmse", "ep", "fista"])
@pytest.mark.parametrize("factor", [1e-2, 1, 1e6])
def test_a_residual_that_contradicts_the_given_noise_is_a_misfit(method, factor):
    A, _, y, noise_var = sparse_problem(200, 30, count=4)
    options = {"prior": unfold.bernoulli_gaussian(0.1)} if method == "ep" else {}
    result = unfold.recover(A, y, method, noise_var=factor * noise_var, **options)
    assert (result.status == ("ok" if factor == 1 else "misfit")).all()


def trained(model, problem):
    return unfold.train(model, problem, layers=5, out="run", **QUICK | {"steps": 10, "batch_size": 64})


@pytest.mark.parametrize(("model", "any_units"), [("lamp_sbl", True), ("lvamp", False), ("lamp", False)])
def test_a_network_knows_its_own_matrix_units_and_noise(model, any_units, device):
    problem = unfold.Problem(m=100, n=160, snr_db=30)
    net = trained(model, problem).to(device)
    y, foreign = (
        next(each.batches("test", 50, 50, device)).measurement.y[:, 0]
        for each in (problem, unfold.Problem(m=100, n=160, snr_db=30, seed=5))
    )
    result = net.recover(y)
    torch.testing.assert_close(result.x, net(y), atol=1e-5, rtol=0)
    assert result.ok.float().mean() > 0.9 and (result.iterations == 5).all()
    noise = torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(device)
    for wrong in (foreign, noise, y + 0.5 * noise):
        assert np.mean(net.recover(wrong).status == "misfit") > 0.8
    for scale in (0.1, 10):
        assert (net.recover(scale * y).ok.float().mean() > 0.5) == any_units


def test_a_network_with_a_dictionary_gives_the_signal_and_its_coefficients():
    problem = unfold.Problem("mmwave", m=24, shape=[4, 8])
    net, y = trained("vamp_sbl", problem), next(problem.batches("test", 3, 3)).measurement.y[:, 0].numpy()
    result = net.recover(y)
    np.testing.assert_allclose(result.x, net(y), atol=1e-4)
    assert result.x.shape == (3, 4, 8) and result.nonzero.shape == result.coefficients.shape == (3, net.facts.N)
    assert net.recover(y[0]).status.shape == () and net.recover(y[:0]).x.shape == (0, 4, 8)


def test_the_command_writes_the_whole_result_and_counts_the_reasons():
    A, _, y, _ = sparse_problem(count=5)
    y[3:] = np.random.default_rng(0).normal(size=(2, 40))
    scipy.io.savemat("data.mat", {"A": A, "Y": y.T + 5})
    done = command("recover", "data.mat:Y", "-o", "x.mat", "--matrix", "data.mat:A", "--intercept")
    assert "2 of 5 vectors should not be trusted: 2 uncertain." in done.stderr
    written, result = scipy.io.loadmat("x.mat", squeeze_me=True), unfold.recover(A, y + 5, intercept=True)
    assert written["status"].tolist() == result.status.tolist()
    for name in ("x", "nonzero", "error", "intercept"):
        np.testing.assert_allclose(written[name].T, getattr(result, name), atol=1e-6)
