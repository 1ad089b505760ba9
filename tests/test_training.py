import math

import pytest
import torch
from support import QUICK, small_problem
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import unfold
from unfold.layers import slots
from unfold.models import MODELS
from unfold.operators.base import Matrix
from unfold.training import loop


def same_weights(one, other):
    return all(torch.equal(a, b) for a, b in zip(one.state_dict().values(), other.state_dict().values(), strict=True))


def nmse_db(network, problem, layers=None):
    batch = next(problem.batches("test", 500, 500))
    error = network(batch.measurement.y[:, 0], layers) - batch.signal[:, 0]
    return 10 * math.log10(error.abs().square().sum() / batch.signal.abs().square().sum())


def test_the_default_model_learns_and_logs(device):
    problem = unfold.Problem(m=60, n=100)
    network = unfold.train(problem=problem, layers=5, steps=50, joint_steps=50, device=device, out="run", quiet=True)
    curve = [nmse_db(network, problem, layers) for layers in range(1, 6)]
    assert curve == sorted(curve, reverse=True) and curve[-1] < -21.5
    assert same_weights(network, unfold.load("run"))
    tags = EventAccumulator("run").Reload().Tags()
    assert {"loss", "nmse_db/layer_01", "nmse_db/layer_05"} <= set(tags["scalars"]) and tags["images"]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("options", [{"tied": False}, {"tied": True}])
@pytest.mark.parametrize("is_complex", [False, True])
def test_every_model_trains(model, options, is_complex, device):
    problem = small_problem(complex=is_complex)
    trained = unfold.train(
        model,
        problem,
        layers=3,
        device=device,
        **QUICK | {"lr": 0.01, "validate_every": 1, "batch_size": 32},
        **options,
    )
    start = unfold.train(model, problem, layers=3, **QUICK | {"steps": 0, "joint_steps": 0}, **options)
    assert len(trained.layers) == (1 if options["tied"] else 3)
    assert math.isfinite(nmse_db(trained, problem)) and not same_weights(trained, start)


@pytest.mark.parametrize(
    "changes",
    [
        {"m": 30, "n": 50},
        {"kappa": 1000},
        {"snr_db": 0},
        {"snr_db": math.inf},
        {"mismatch": 0.1, "mismatch_redraw": True},
    ],
)
@pytest.mark.parametrize("model", ["lamp_sbl", "vamp_sbl", "vampire"])
def test_hard_settings_train_without_nan(model, changes, device):
    problem = unfold.Problem(**{"m": 24, "n": 40} | changes)
    network = unfold.train(model, problem, layers=4, device=device, **QUICK | {"steps": 20, "validate_every": 10})
    assert nmse_db(network, problem) < 0.5


@pytest.mark.parametrize(
    ("model", "changes", "options"),
    [
        ("lamp_sbl", {}, {}),
        ("lamp_sbl", {"complex": True, "m": 24}, {"tied_matrices": True}),
        ("lamp_sbl", {}, {"learn_B": False}),
        ("lista", {}, {}),
        ("vampire", {}, {}),
    ],
)
def test_the_algebra_for_large_matrices_trains_the_same_weights(model, changes, options, monkeypatch):
    problem, settings = small_problem(**changes), QUICK | options | {"layers": 3, "lr": 0.01}
    plain = unfold.train(model, problem, **settings)
    monkeypatch.setattr(slots, "_is_large", lambda M, N: True)
    large = unfold.train(model, problem, **settings)
    torch.testing.assert_close(large.state_dict(), plain.state_dict(), atol=1e-4, rtol=0)


def test_a_large_matrix_is_formed_once_while_frozen_and_never_while_its_ridge_trains(monkeypatch):
    monkeypatch.setattr(slots, "_is_large", lambda M, N: True)
    network = unfold.train(problem=small_problem(), layers=1, device="cpu", **QUICK)
    layer, A = network.layer(0), Matrix(network.A[None])
    B = layer.B(layer.B_start(A))
    assert layer.B(layer.B_start(A)) is B
    layer.B.delta.add_(1)
    expected = B.dense() + layer.B.unit
    torch.testing.assert_close(layer.B(layer.B_start(A)).dense(), expected)

    B, v = layer.requires_grad_().B(layer.B_start(A)), torch.ones(1, 1, A.M)
    torch.testing.assert_close(B.H.dense(), expected.mT)
    monkeypatch.setattr(slots.Unformed, "dense", lambda _: pytest.fail("B was formed"))
    torch.testing.assert_close(layer.B(layer.B_start(A))(v), v @ expected.mT)


def test_the_seed_decides_the_result():
    first, again, other = (unfold.train(problem=small_problem(seed=seed), layers=2, **QUICK) for seed in (0, 0, 1))
    assert same_weights(first, again) and not same_weights(first, other)


def test_training_leaves_the_global_generator_alone():
    before = torch.get_rng_state()
    unfold.train(problem=small_problem(), layers=2, **QUICK)
    assert torch.equal(before, torch.get_rng_state())


def test_earlier_layers_stay_frozen():
    two, three = (unfold.train(problem=small_problem(), layers=k, **QUICK | {"joint_steps": 0}) for k in (2, 3))
    assert same_weights(two.layers, three.layers[:2])


def test_a_stage_that_cannot_improve_keeps_its_best_and_runs_out_of_patience():
    settings = QUICK | {"joint_steps": 0, "steps": 1000, "patience": 4, "matrix_lr": 1e4}
    network = unfold.train("lamp_sbl_paper", small_problem(), layers=1, out="run", **settings)
    assert not network.layer(0).B.delta.any()
    assert torch.load("run/state.ckpt")["progress"]["total_steps"] == 4


def test_a_non_finite_step_never_reaches_the_weights(monkeypatch, device):
    problem, seen, draw = small_problem(), [], unfold.Problem.draw

    def poisoned(self, count, generator, stream="train"):
        batch = draw(self, count, generator, stream)
        return batch._replace(signal=batch.signal * math.nan) if stream == "train" else batch

    monkeypatch.setattr(unfold.Problem, "draw", poisoned)
    monkeypatch.setattr(
        loop.Stagewise, "save", lambda self: seen.append(self.network.layer(0).B.delta.abs().sum().item())
    )
    monkeypatch.setattr(loop, "SAVE_EVERY_SECONDS", 0)
    unfold.train(problem=problem, layers=1, device=device, **QUICK)
    assert seen == [0] * 4


def test_a_run_that_ends_worse_than_its_start_says_so(monkeypatch, capsys):
    def ruin(self, quiet):
        self.network.layer(0).B.delta.data.fill_(5)

    monkeypatch.setattr(loop.Stagewise, "fit", ruin)
    unfold.train(problem=small_problem(), layers=1, **QUICK)
    assert "worse than its untrained start" in capsys.readouterr().err


@pytest.mark.parametrize("stop_after", [1, 2, 3, 7])
@pytest.mark.parametrize("model", ["lamp_sbl", "lamp"])
def test_resuming_from_any_round_gives_the_same_weights(model, stop_after, monkeypatch):
    whole = unfold.train(model, small_problem(), layers=3, **QUICK)
    save, rounds = loop.Stagewise.save, []

    def save_then_stop(self):
        save(self)
        self.next_save = 0
        rounds.append(1)
        if len(rounds) == stop_after:
            raise OSError("disk full")

    monkeypatch.setattr(loop.Stagewise, "save", save_then_stop)
    with pytest.raises(OSError, match="disk full"):
        unfold.train(model, small_problem(), layers=3, out="run", **QUICK)
    with pytest.raises(unfold.InputError, match="has not finished"):
        unfold.load("run")
    assert same_weights(whole, unfold.train(model, small_problem(), layers=3, resume="run", **QUICK))


@pytest.mark.parametrize(
    ("key", "make", "cause"),
    [
        ("signals", lambda scale: scale * torch.ones(40, 20), "signals have changed"),
        ("A", lambda scale: scale * torch.eye(12, 20), "matrix has changed"),
        ("D", lambda scale: scale * torch.eye(20), "dictionary has changed"),
        ("prior", lambda scale: unfold.bernoulli_gaussian(0.1, scale), "prior has changed"),
    ],
)
def test_resuming_with_other_data_is_refused(key, make, cause):
    unfold.train(problem=small_problem(**{key: make(1)}), layers=1, out="run", **QUICK)
    with pytest.raises(unfold.InputError, match=cause):
        unfold.train(problem=small_problem(**{key: make(2)}), layers=1, resume="run", **QUICK)


def test_weights_for_any_matrix_train_on_the_mixture():
    from unfold.problems.mixture import Mixture
    from unfold.settings.config import problem_config

    mixture = Mixture(problem_config("mixture", m=20, n=40))
    network = unfold.train("vamp_sbl", mixture, layers=3, tied=True, hidden=8, **QUICK | {"batch_size": 16})
    batch = next(small_problem().batches("test", 4, 4))
    assert unfold.recover(batch.true_A[0], batch.measurement.y[:, 0], network, iterations=6).x.isfinite().all()
    with pytest.raises(unfold.InputError, match="no matrix of its own"):
        network(torch.ones(20))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("model", MODELS)
def test_a_cuda_graph_trains_like_eager_steps(model):
    graphed, eager = (
        unfold.train(model, small_problem(), layers=2, device="cuda", cuda_graph=flag, **QUICK | {"lr": 0.01})
        for flag in (True, False)
    )
    torch.testing.assert_close(graphed.state_dict(), eager.state_dict(), atol=1e-4, rtol=0)


def test_a_large_mismatch_is_learned_at_the_default_rate():
    problem = small_problem("ternary", mismatch=0.3, power_profile=1)
    network = unfold.train("vampire", problem, layers=2, steps=100, joint_steps=0, device="cpu", quiet=True)
    assert nmse_db(network, problem) < nmse_db(unfold.train("vampire", problem, layers=2, **QUICK), problem) - 2
