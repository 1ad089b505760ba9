"""The fused layers against the torch layers, which define them, and the doors that lead to them."""

import gc
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from support import ENVIRONMENT, QUICK, nmse_db, normal, small_problem, sparse_problem
from test_contract import disturbed, untrained
from torch.autograd import forward_ad

import unfold
from unfold.kernels import tiles
from unfold.recovery import last_matrix

SIZES = [(37, 70), (40, 33), (260, 270)]  # wide, tall, and too large for the small products


@pytest.fixture
def in_torch(monkeypatch):
    """Calls a function with every kernel passed up, and makes sure that one would have run."""

    def call(function, *arguments, **keywords):
        asked = []
        with monkeypatch.context() as patches:
            patches.setattr(tiles, "attempt", lambda *_: asked.append(True))
            answer = function(*arguments, **keywords)
        assert asked
        return answer

    return call


def assert_same(found, expected, tolerance):
    for name, part in expected._asdict().items():
        own = getattr(found, name)
        assert type(own) is type(part), name
        if part is not None:
            own, part = np.asarray(own), np.asarray(part)
            assert (own.shape, own.dtype) == (part.shape, part.dtype), name
            if part.dtype.kind in "fc":
                np.testing.assert_allclose(own, part, rtol=0, atol=tolerance * abs(part).max(), err_msg=name)
            else:
                np.testing.assert_array_equal(own, part, err_msg=name)


@pytest.mark.parametrize("model", ["vamp_sbl", "shipped vamp_sbl", "lamp_sbl", "lamp_sbl_sparse"])
@pytest.mark.parametrize(("is_complex", "snapshots"), [(False, 1), (True, 1), (False, 2), (True, 3)])
@pytest.mark.parametrize("size", SIZES)
def test_a_network_gives_the_same_by_its_kernel(model, is_complex, snapshots, size, in_torch):
    problem = small_problem(m=size[0], n=size[1], complex=is_complex, snapshots=snapshots, power_profile=0.5)
    network = disturbed(untrained(model, problem, 4, **({"hidden": 5} if "shipped" in model else {})))
    y = next(problem.batches("test", 75, 75)).measurement.y.squeeze(1)
    y = y.to(torch.promote_types(y.dtype, torch.float64))
    with torch.no_grad():
        for some, depth in ((y, 4), (y[0], 2)):
            expected = in_torch(network, some, depth)
            torch.testing.assert_close(network(some, depth), expected, rtol=0, atol=1e-4 * expected.abs().max())
    if size == SIZES[0]:
        assert_same(network.recover(y), in_torch(network.recover, y), 1e-4)


def uneven(A):
    return A * np.linspace(0.6, 1.4, A.shape[1])


def dense_and_tall(rng):
    A = normal(rng, (120, 40))
    return A, normal(rng, (30, 40)) @ A.T + 0.2 * normal(rng, (30, 120))


def with_a_strong_entry(rng):
    A, x, y, _ = sparse_problem(60, 100, 30, 40)
    return A, y + 1000 * A[:, 0]


def very_sparse(rng):
    A = normal(rng, (60, 100)) / 60**0.5
    return A, normal(rng, (30, 2)) @ A[:, :2].T + 1e-3 * normal(rng, (30, 60))


CASES = {
    "plain": lambda rng: sparse_problem(50, 90, 150, 20)[::2],
    "complex": lambda rng: sparse_problem(50, 90, 40, 30, is_complex=True)[::2],
    "noisy": lambda rng: sparse_problem(50, 90, 40, 6)[::2],
    "copied rows": lambda rng: [np.repeat(part, 2, axis) for part, axis in zip(sparse_problem(50, 90)[::2], (0, 1))],
    "dense and tall": dense_and_tall,
    "very sparse": very_sparse,
    "a strong entry": with_a_strong_entry,
    "a zero vector": lambda rng: (normal(rng, (40, 60)), np.zeros((2, 40))),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("options", [{}, {"noise_var": 0.002}, {"iterations": 3}, {"intercept": True}], ids=str)
def test_recover_gives_the_same_by_its_kernel(case, options, in_torch):
    A, y = CASES[case](np.random.default_rng(0))
    assert_same(unfold.recover(uneven(A), y, **options), in_torch(unfold.recover, uneven(A), y, **options), 1e-4)


@pytest.mark.parametrize("scale", [1e-25, 1e-9, 1e9, 1e25])
def test_single_precision_holds_at_any_scale(scale):
    A, x, y, _ = sparse_problem(50, 90, 20, 60)
    result = unfold.recover(A.astype("f4"), (scale * y).astype("f4"))
    assert nmse_db(result.x.astype(float) / scale, x) < -60 and result.ok.all() and (result.error < 1e-5).all()


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize(("rows", "options"), [(0, {}), (slice(3), {"noise_var": 2e-4}), (slice(3), {"joint": True})])
def test_a_second_call_skips_the_checks_and_gives_the_same(kind, rows, options):
    A, _, y, _ = sparse_problem(50, 90, 1, snapshots=3)
    A, y = kind(A), kind(y[0])
    last_matrix.forget()
    first = unfold.recover(A, y[rows], **options)
    assert last_matrix.again(A, y[rows], options.get("noise_var"), "joint" in options) is not None
    assert_same(unfold.recover(A, y[rows], **options), first, 0)


def test_a_second_call_notices_what_has_changed():
    A, _, y, _ = sparse_problem(50, 90)
    x = unfold.recover(A, y).x
    A[:, -1] *= -1
    np.testing.assert_allclose(unfold.recover(A, y).x[:, -1], -x[:, -1], rtol=1e-6, atol=1e-12)
    for bad, cause in ((y * np.nan, "NaN"), (y * np.inf, "NaN"), (y.T, "transpose")):
        with pytest.raises(unfold.InputError, match=cause):
            unfold.recover(A, bad)
    with pytest.raises(unfold.InputError, match="noise_var"):
        unfold.recover(A, y, noise_var=-1.0)


def test_threads_give_the_same_and_leave_blas_as_it_was():
    from threadpoolctl import threadpool_info, threadpool_limits

    A, _, y, _ = sparse_problem(50, 90, 400)
    alone = unfold.recover(A, y)
    with threadpool_limits(2):
        torch.set_num_threads(3)
        try:
            before = threadpool_info()
            assert_same(unfold.recover(A, y), alone, 1e-9)
            assert threadpool_info() == before
        finally:
            torch.set_num_threads(1)


def test_hooks_and_gradients_take_the_torch_layers():
    network, seen = untrained("lamp_sbl", small_problem()).requires_grad_(False), []
    y = torch.ones(2, 12)
    assert not network(y).requires_grad
    hook = network.layer(1).register_forward_hook(lambda *_: seen.append(True))
    network(y)
    hook.remove()
    network(y)
    assert seen == [True] and network.requires_grad_()(y).requires_grad


def test_the_sparse_network_has_exact_zeros_and_reports_what_they_save():
    problem = small_problem(m=60, n=100)
    network = unfold.train("lamp_sbl_sparse", problem, layers=4, **QUICK | {"joint_steps": 30})
    y = next(problem.batches("test", 200, 200)).measurement.y
    counts = [network(y, depth).count_nonzero().item() / 200 for depth in (1, 2, 3)]
    report = unfold.evaluate(network, methods=[], bounds=[], trials=200, target_db=-10)
    depth, found = (report.summary[0][f"{name}_to_target"] for name in ("iterations", "multiplications"))
    assert depth > 1 and max(counts) < 50 and found == pytest.approx(100 * (60 + sum(counts[: depth - 1])), rel=0.02)


def test_a_small_first_call_never_waits_for_the_compiler(tmp_path):
    code = (
        "import numpy as np, torch, unfold; from numba.core import event; torch.set_num_threads(4);"
        "rng = np.random.default_rng(0); A = rng.normal(size=(150, 250));"
        "y = A.T[:50] + 0.3 * rng.normal(size=(50, 150))\n"
        "with event.install_recorder('numba:run_pass') as passes: result = unfold.recover(A, y)\n"
        "assert not passes.buffer and (result.x.argmax(-1) == np.arange(50)).all()"
    )
    environment = ENVIRONMENT | {"NUMBA_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(("is_complex", "snapshots"), [(False, None), (True, 3)])
@pytest.mark.parametrize(
    "options", [{"noise_var": 2e-4}, {"noise_var": 0.0}, {"iterations": 7}, {"noise_var": 9.0}], ids=str
)
@pytest.mark.parametrize("size", [(40, 70), (70, 40), (10, 40)])
def test_omp_gives_the_same_by_its_kernel(is_complex, snapshots, options, size, in_torch):
    A, _, y, _ = sparse_problem(*size, 30, is_complex=is_complex, snapshots=snapshots)
    A[:, 5], y[0], y[1], given = 0, 0, A[:, 0] - A[:, 1], (options | {"joint": bool(snapshots)})
    assert_same(
        unfold.recover(uneven(A), y, "omp", **given), in_torch(unfold.recover, uneven(A), y, "omp", **given), 1e-7
    )


@pytest.mark.filterwarnings("ignore")
def test_whatever_follows_each_step_gets_the_torch_layers():
    network = disturbed(untrained("lamp_sbl", small_problem())).requires_grad_(False)
    y, other = torch.randn(2, 3, 12, generator=torch.Generator().manual_seed(0))
    gradient = torch.func.grad(lambda y: network(y).sum())(y[0])  # before anything was derived
    x = network(other)
    torch.testing.assert_close(torch.jit.trace(network, y)(other), x)
    jacobian = torch.autograd.functional.jacobian(network, y[0])
    torch.testing.assert_close(torch.func.jacrev(network)(y[0]), jacobian)
    torch.testing.assert_close(gradient, jacobian.sum(0), atol=1e-4, rtol=0)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(network(forward_ad.make_dual(y[0], other[0]))).tangent
    torch.testing.assert_close(tangent, jacobian @ other[0], atol=1e-4, rtol=0)


def test_a_network_that_moves_to_shared_memory_goes_on():
    network, y = untrained("lamp_sbl", small_problem(m=400, n=600), 2).requires_grad_(False), torch.ones(400)
    x = network(y)
    assert torch.equal(network.share_memory()(y), x)


def test_the_last_matrix_keeps_nothing_of_networks_that_are_gone():
    A, _, y, _ = sparse_problem()
    for model in ("vamp_sbl", "lamp_sbl_sparse") * 3:
        network = untrained(model, small_problem()).requires_grad_(False)
        unfold.recover(A, y, network)
        alive = weakref.ref(network.layer(0))
        del network
        gc.collect()
        assert alive() is None and len(last_matrix._last.operator.weighted) == 2


def test_the_command_does_not_import_numba_for_a_small_file():
    A, _, y, _ = sparse_problem(60, 100)
    np.savez("data.npz", A=A, y=y)
    code = "import sys; from unfold.cli.recover import main; main(); assert 'numba' not in sys.modules"
    words = [sys.executable, "-c", code, "data.npz:y", "--matrix", "data.npz:A", "-o", "x.npy"]
    subprocess.run(words, env=ENVIRONMENT, check=True)
    np.testing.assert_allclose(np.load("x.npy"), unfold.recover(A, y).x, atol=1e-6)
