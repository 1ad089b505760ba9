"""What holds for every method and model: real and complex, in both precisions, with shared and per-vector matrices."""

import itertools
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
from support import QUICK, nmse_db, small_problem, sparse_problem

import unfold
from unfold.formulas.sites import BOUNDED, VAMPIRE
from unfold.layers.parts.crossovers import Crossover
from unfold.layers.parts.m_step import Profile
from unfold.layers.vamp import Vamp
from unfold.methods import METHODS, solver, told
from unfold.models import MODELS, build_layers
from unfold.network import checkpoint
from unfold.settings.config import preset
from unfold.training.stages import errors

TOLD = {"ep", "vampire", "seq_vampire"}
NEEDS_NOISE = TOLD | {"ista", "fista", "omp", "lmmse"}
KINDS = list(itertools.product([False, True], [False, True]))
VARIANTS = {name: (name, {}) for name in MODELS} | {
    "shipped vamp_sbl": ("vamp_sbl", preset("experiment", "pretrained_vamp_sbl")["model"]),
    "shipped exact_sbl": ("exact_sbl", preset("experiment", "pretrained_exact_sbl")["model"]),
    "structured vamp_sbl": ("vamp_sbl", {"hidden": 4, "neighbours": 2, "profile": True}),
    "structured lamp_sbl": ("lamp_sbl", {"neighbours": 1, "profile": True}),
    "printed vampire": ("vampire", {"crossover": "vampire"}),
    "printed seq_vampire": ("seq_vampire", {"crossover": "vampire"}),
}


def options_of(method, noise_var):
    options = {"prior": unfold.bernoulli_gaussian(0.1)} if method in TOLD else {}
    return options | ({"noise_var": noise_var} if method in NEEDS_NOISE else {})


def untrained(model, problem, depth=3, **options):
    model, variant = VARIANTS[model]
    settings = preset("model", model)["model"] | variant | options
    layers = build_layers(settings, depth, problem.facts)
    for module in torch.nn.ModuleList(layers).modules():
        if isinstance(module, Profile):
            module.fit(lambda: torch.linspace(0.2, 2, problem.facts.N))
    return unfold.Network(layers, problem.facts, {"model": settings, "layers": depth}, problem.A, problem.true_A)


def disturbed(network):
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in network.parameters():
            parameter += 0.03 * torch.randn(parameter.shape, generator=generator)
    return network


def outputs(network, measurement):
    measurement = network.layer(0).prepare(measurement)
    return measurement.signal(list(network.states(measurement, network.depth))[-1].x)


def measurement_of(problem, network, dtype, device, count=4):
    batch = next(problem.batches("test", count, count, device))
    y, matrix = batch.measurement[:2]
    dtype = dtype.to_complex() if y.is_complex() else dtype
    return unfold.Measurement(
        y.to(dtype), matrix.to(dtype), batch.noise_var if network.layer(0).needs_noise_var else None
    )


@pytest.mark.parametrize("method", [None, *METHODS])
@pytest.mark.parametrize(("is_complex", "per_vector"), KINDS)
@pytest.mark.parametrize("precision", [np.float32, np.float64])
def test_methods(method, is_complex, per_vector, precision, device):
    A, x, y, noise_var = sparse_problem(count=5, is_complex=is_complex, per_vector=per_vector)
    dtype = np.result_type(precision, np.complex64) if is_complex else precision
    A, y, options = A.astype(dtype), y.astype(dtype), options_of(method, noise_var) | {"device": device}
    before = A.copy(), y.copy()

    result = unfold.recover(A, y, method, **options)
    assert result.x.dtype == dtype and result.x.shape == x.shape and result.ok.shape == (5,)
    assert nmse_db(result.x, x) < (-2 if method == "lmmse" else -14)
    assert result.x_var is None or (result.x_var.dtype == precision and (result.x_var >= 0).all())
    assert np.array_equal(A, before[0]) and np.array_equal(y, before[1])

    fixed = unfold.recover(A, y, method, iterations=4, **options)
    alone = unfold.recover(A[3] if per_vector else A, y[3], method, iterations=4, **options)
    assert (fixed.iterations == 4).all()
    np.testing.assert_allclose(alone.x, fixed.x[3], atol=1e-3 if precision == np.float32 else 1e-9)
    if precision == np.float64:
        alone = unfold.recover(A[3] if per_vector else A, y[3], method, **options)
        assert alone.iterations == result.iterations[3] and alone.ok == result.ok[3]
        np.testing.assert_allclose(alone.x, result.x[3], atol=1e-7)


@pytest.mark.parametrize("method", [None, *METHODS])
@pytest.mark.parametrize("is_complex", [False, True])
def test_methods_share_a_support_over_snapshots(method, is_complex, device):
    A, x, y, noise_var = sparse_problem(100, 160, count=3, snr_db=20, is_complex=is_complex, snapshots=4)
    result = unfold.recover(A, y, method, joint=True, device=device, **options_of(method, noise_var))
    assert result.x.shape == x.shape and result.ok.shape == (3,)
    assert nmse_db(result.x, x) < (-2 if method == "lmmse" else -14)


@pytest.mark.parametrize("method", [None, *(method for method in METHODS if method not in TOLD)])
@pytest.mark.parametrize(("y_scale", "A_scale"), [(1e-20, 1), (1e20, 1), (1, 1e-12), (1, 1e12), (0, 1)])
def test_scaling_the_input_only_scales_the_answer(method, y_scale, A_scale):
    A, _, y, noise_var = sparse_problem(count=3)
    plain = unfold.recover(A.astype("f4"), y.astype("f4"), method, iterations=8, **options_of(method, noise_var))
    options = options_of(method, noise_var * y_scale**2)
    scaled = unfold.recover((A * A_scale).astype("f4"), (y * y_scale).astype("f4"), method, iterations=8, **options)
    assert np.array_equal(scaled.ok, plain.ok) if y_scale else scaled.ok.all()
    np.testing.assert_allclose(scaled.x.astype("f8") * A_scale, plain.x.astype("f8") * y_scale, atol=2e-3 * y_scale)


@pytest.mark.parametrize("method", [None, *METHODS])
def test_zero_columns_and_repeated_rows_give_finite_answers(method):
    A, x, _, noise_var = sparse_problem(100, 160, count=3)
    A[:, 5], A[-3:], x[:, 5] = 0, A[:3], 0
    result = unfold.recover(A, x @ A.T, method, **options_of(method, noise_var))
    assert np.isfinite(result.x).all() and (result.ok.all() or method == "amp")  # AMP needs independent rows
    assert nmse_db(result.x[result.ok], x[result.ok]) < (-2 if method == "lmmse" else -10)


@pytest.mark.parametrize("model", VARIANTS)
@pytest.mark.parametrize(("is_complex", "per_vector"), KINDS)
@pytest.mark.parametrize("precision", [torch.float32, torch.float64])
def test_models(model, is_complex, per_vector, precision, device):
    problem = small_problem(complex=is_complex, redraw=per_vector, exact_count=True)
    network = disturbed(untrained(model, problem)).requires_grad_(False).to(device)
    measurement = measurement_of(problem, network, precision, device)
    y, A = measurement.y.clone(), measurement.A.clone()

    x = outputs(network, measurement)
    assert x.dtype == y.dtype and x.isfinite().all() and x.abs().max() > 0
    assert torch.equal(measurement.y, y) and torch.equal(measurement.A, A)
    tolerance = 1e-3 if precision == torch.float32 else 1e-9
    torch.testing.assert_close(outputs(network, measurement.rows(slice(2, 3))), x[2:3], atol=tolerance, rtol=0)

    checkpoint.save(network, Path("model.ckpt"))
    assert torch.equal(outputs(unfold.load("model.ckpt").to(device), measurement), x)


@pytest.mark.parametrize("model", VARIANTS)
@pytest.mark.parametrize(("is_complex", "per_vector"), KINDS)
def test_gradients_match_finite_differences(model, is_complex, per_vector, device):
    problem = small_problem(complex=is_complex, redraw=per_vector, exact_count=True)
    options = {"start": "data", "learn_A": True} if model == "lamp_sbl_paper" else {}
    network = disturbed(untrained(model, problem, **options)).double().to(device)
    measurement = measurement_of(problem, network, torch.float64, device)
    measurement = measurement._replace(y=measurement.y.requires_grad_())
    leaves = [measurement.y, *(p for p in network.parameters() if p.requires_grad)]
    generator = torch.Generator().manual_seed(1)
    directions = [torch.randn(leaf.shape, dtype=leaf.dtype, generator=generator).to(device) for leaf in leaves]

    def loss_after(step):
        for leaf, direction in zip(leaves, directions):
            leaf.data += step * direction
        return (outputs(network, measurement) - 0.1).abs().square().sum()

    gradients = torch.autograd.grad(loss_after(0), leaves, allow_unused=True, materialize_grads=True)
    slope = sum((gradient.conj() * direction).real.sum() for gradient, direction in zip(gradients, directions))
    # A larger step can swap two entries of a sorted pass, where the loss jumps.
    difference = (loss_after(1e-9) - loss_after(-2e-9)) / 2e-9
    assert slope.item() == pytest.approx(difference.item(), rel=1e-3)


@pytest.mark.parametrize(
    ("model", "method"),
    [("lamp_sbl_paper", "amp_sbl"), ("vampire", "vampire"), ("seq_vampire", "seq_vampire"), ("lvamp", "vamp")],
)
@pytest.mark.parametrize(("is_complex", "per_vector"), KINDS)
@pytest.mark.parametrize("precision", [torch.float32, torch.float64])
def test_untrained_models_equal_their_classical_solvers(model, method, is_complex, per_vector, precision, device):
    problem = small_problem(complex=is_complex, redraw=per_vector, exact_count=True)
    options = {"start": "paper"} if method == "amp_sbl" else {"prior": problem.facts.prior}
    network = untrained(model, problem).to(device)
    classical = unfold.Network(
        [solver(method, is_complex, **options)], problem.facts, {"model": {"tied": True}, "layers": 3}
    )
    measurement = measurement_of(problem, network, precision, device)
    tolerance = 1e-3 if precision == torch.float32 else 1e-7
    torch.testing.assert_close(
        outputs(network, measurement), outputs(classical.to(device), measurement), atol=tolerance, rtol=0
    )


def test_the_table_has_every_option_that_adds_a_module():
    modules = [module for model in VARIANTS for module in untrained(model, small_problem()).modules()]
    assert {"Controller", "Neighbours", "Profile"} <= {type(module).__name__ for module in modules}
    assert {BOUNDED, VAMPIRE} <= {module.kind for module in modules if isinstance(module, Crossover)}


@pytest.mark.parametrize("model", ["lamp_sbl", "lamp_sbl_paper", "vampire", "seq_vampire"])
def test_a_layers_own_matrices_reach_its_output(model):
    problem = small_problem()
    network = untrained(model, problem)
    outputs(network, measurement_of(problem, network, torch.float32, "cpu")).square().sum().backward()
    assert network.layer(2).A.delta.grad.norm() > 0 and network.layer(2).B.delta.grad.norm() > 0


@pytest.mark.parametrize("model", VARIANTS)
def test_repeated_calls_of_a_network_agree(model, device):
    problem = small_problem()
    network = disturbed(untrained(model, problem)).requires_grad_(False).to(device)
    for batch in problem.batches("test", 18, 3, device):
        y = batch.measurement.y
        torch.testing.assert_close(network(y[:, 0]), network.estimate(y, 3)[:, 0], atol=1e-4, rtol=0)


class Wiener(unfold.Layer):
    """A user's layer that computes with `measurement.noise_var`."""

    needs_noise_var = True

    def __init__(self, scaled=False):
        super().__init__()
        self.scaled, self.step = scaled, torch.nn.Parameter(torch.tensor(0.3))

    def prepare(self, measurement):
        return measurement.normalised() if self.scaled else measurement

    def init(self, measurement):
        return namedtuple("State", "x")(measurement.zeros())

    def forward(self, state, measurement):
        step = self.step * measurement.residual(state.x) / (1 + measurement.noise_var)
        return state._replace(x=state.x + step @ measurement.A.conj())


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "c16"])
def test_a_users_layer_is_told_the_noise_in_the_precision_of_y(scaled, dtype):
    A, _, y, noise_var = sparse_problem()
    x = unfold.recover(A.astype(dtype), y.astype(dtype), Wiener(scaled), noise_var=noise_var, iterations=1).x
    assert x.dtype == dtype
    np.testing.assert_allclose(x, 0.3 * y @ A, rtol=0.1, atol=1e-5)


def test_a_users_layer_that_is_told_the_noise_trains():
    network = unfold.train(Wiener, small_problem(), layers=2, **QUICK)
    for dtype in (torch.float32, torch.float64):
        assert network(torch.ones(12, dtype=dtype)).dtype == dtype


class MetaGenerator(torch.Generator):
    device = torch.device("meta")


@pytest.mark.parametrize("name", [*(f"model {name}" for name in VARIANTS), *(f"method {name}" for name in METHODS)])
@pytest.mark.parametrize("changes", [{}, {"redraw": True}, {"snapshots": 2, "dictionary": "dft"}])
def test_a_step_keeps_to_its_device_and_reads_no_value(name, changes):
    """What a GPU and its graphs need, checked without one: meta tensors have no values and mix with no others."""
    (kind, name), problem = name.split(maxsplit=1), small_problem(**changes)
    if kind == "model":
        network = untrained(name, problem)
    else:
        layer = solver(name, problem.facts.is_complex, **told(name, problem.facts.prior))
        network = unfold.Network([layer], problem.facts, {"model": {"tied": True}, "layers": 2})
    loss = errors(network.to("meta"), problem.draw(4, MetaGenerator()), 2).sum()
    if loss.requires_grad:
        loss.backward()
    assert loss.is_meta


@pytest.mark.parametrize(("is_complex", "M"), [(False, 40), (True, 40), (False, 200)])
def test_vamp_without_an_svd_gives_the_same_answer(is_complex, M, monkeypatch):
    A, _, y, noise_var = sparse_problem(M, is_complex=is_complex, per_vector=True)
    options = {"prior": unfold.bernoulli_gaussian(0.1), "noise_var": noise_var, "iterations": 5}
    expected = unfold.recover(A, y, "vamp", **options).x
    monkeypatch.setattr(Vamp, "skips_svd", lambda *_: True)
    monkeypatch.delattr(torch.linalg, "eigh")
    np.testing.assert_allclose(unfold.recover(A, y, "vamp", **options).x, expected, atol=1e-9)
