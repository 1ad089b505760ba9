"""A network in use: it follows changes, gives true gradients, and compiles only when asked."""

import copy
import pickle
import shutil
import subprocess
import sys
import time
import warnings
from pathlib import Path

import pytest
import torch
from support import ENVIRONMENT, QUICK, small_problem

import unfold
from unfold.models import MODELS

STORED = Path(__file__).parent / "checkpoints"


def stored(name, device="cpu"):
    """A trained network and a y for it."""
    path = next(STORED.glob(f"*/{name}.ckpt"))
    return unfold.load(path).to(device), torch.load(path)["y"].to(device)


def rebuilt(network):
    """The network as it is now, without anything that it may have kept."""
    unfold.network.checkpoint.save(network, Path("now.ckpt"))
    return unfold.load("now.ckpt").to(network.device)


class Counter:
    """A backend of torch.compile that keeps the graphs, and counts their calls."""

    def __init__(self):
        self.graphs, self.calls = [], 0

    def __call__(self, graph, _):
        self.graphs.append(graph)

        def run(*inputs):
            self.calls += 1
            return graph(*inputs)

        return run


def ridge(network):
    return network.layer(0).B_start.log_ridge


EDITS = {
    "a new matrix": ("vamp_sbl", lambda network: setattr(network, "A", network.A.flip(0).numpy())),
    "the matrix in place": ("lamp_sbl", lambda network: network.A.neg_()),
    "a ridge": ("lamp_sbl", lambda network: ridge(network).add_(3)),
    "a ridge's data": ("lamp_sbl", lambda network: setattr(ridge(network), "data", ridge(network) + 3)),
    "a gain's data, in place": ("vamp_sbl", lambda network: network.layer(0).gains.theta.data.add_(0.5)),
    "the matrix's data, in place": ("lamp_sbl", lambda network: network.A.data.neg_()),
    "a gain": ("lamp_sbl", lambda network: network.layer(0).gains.theta.add_(0.5)),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("compiled", [False, True])
def test_a_change_reaches_the_next_call(edit, compiled, device):
    name, change = EDITS[edit]
    network, y = stored(name, device)
    if compiled:
        network.compile(backend="eager", fullgraph=True)
    before = network(y, 1)
    change(network)
    assert not torch.allclose(network(y, 1), before, atol=1e-3)
    torch.testing.assert_close(network(y, 1), rebuilt(network)(y, 1))


def test_a_matrix_that_cannot_serve_is_refused():
    (bound, _), (free, _) = stored("lamp_sbl"), stored("vamp_sbl")
    with pytest.raises(unfold.InputError, match="its own matrix"):
        bound.A = -bound.A
    for A, cause in ((free.A.T, "must be"), (free.A * torch.nan, "NaN"), (free.A.clone().requires_grad_(), "detach")):
        with pytest.raises(unfold.InputError, match=cause):
            free.A = A


@pytest.mark.parametrize("model", ["vamp_sbl", "exact_sbl"])
def test_a_controller_passes_on_true_gradients(model):
    problem = small_problem()
    network = unfold.train(model, problem, layers=4, hidden=8, tied=True, **QUICK).double().train()
    network.requires_grad_(False)
    for name, weight in network.named_parameters():
        if "outer_weight" in name:
            weight.normal_(0, 0.05, generator=torch.Generator().manual_seed(0))
    y = next(problem.batches("test", 1, 1)).measurement.y.double().requires_grad_()
    assert torch.autograd.gradcheck(lambda y: 1e3 * network(y).square().sum(), y, rtol=1e-4)


def test_nothing_compiles_by_the_clock(monkeypatch):
    network, y = stored("lamp_sbl")
    hours = iter(range(0, 10**9, 3600))
    monkeypatch.setattr(time, "perf_counter", lambda: next(hours))
    monkeypatch.setattr(torch, "compile", lambda *_, **__: pytest.fail("it compiled"))
    assert all(torch.equal(network(y), network(y)) for _ in range(3))


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.filterwarnings("error:torch.compile failed")
def test_every_model_compiles_into_one_graph(model, device):
    (network, y), backend = stored(model, device), Counter()
    depth = 1 if model == "seq_vampire" else 2  # a pass is unrolled, coordinate by coordinate
    expected = network(y, depth)
    network.compile(backend=backend, fullgraph=True)
    for _ in range(2):
        torch.testing.assert_close(network(y, depth), expected, atol=1e-4, rtol=0)
    assert (len(backend.graphs), backend.calls) == (1, 2) and "linalg_eigh" not in backend.graphs[0].code


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a compiler")
@pytest.mark.filterwarnings("error:torch.compile failed")
def test_the_default_network_compiles_to_machine_code(device):
    network = unfold.train(problem=small_problem(), layers=2, **QUICK).to(device)
    y = next(small_problem().batches("test", 20_000, 20_000, device)).measurement.y[:, 0]  # enough for oneDNN
    expected = network(y)
    network.compile(mode="reduce-overhead" if device == "cuda" else None)
    answers = [network(sign * y) for sign in (1, -1, 1, -1)]
    torch.testing.assert_close(answers, [expected, -expected] * 2, atol=1e-3, rtol=0)


def test_without_a_compiler_a_network_warns_once_and_goes_on():
    code = (
        "import sys, torch, unfold, warnings; warnings.simplefilter('always', RuntimeWarning);"
        "net, stored = unfold.load(sys.argv[1]), torch.load(sys.argv[1]); x = net(stored['y'], 1); net.compile();"
        "assert all(torch.equal(net(stored['y'], 1), x) for _ in range(3))"
    )
    environment = ENVIRONMENT | {"CXX": "/nonexistent", "TORCHINDUCTOR_CACHE_DIR": str(Path("cache").absolute())}
    words = [sys.executable, "-c", code, STORED / "version-1/lista.ckpt"]
    done = subprocess.run(words, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and done.stderr.count("runs uncompiled") == 1, done.stderr


def test_bad_options_of_compile_are_refused_at_once():
    for options in ({"backend": "absent"}, {"mode": "fastest"}, {"fulgraph": True}):
        with pytest.raises(unfold.InputError, match="torch.compile"):
            stored("lista")[0].compile(**options)


def test_a_compiled_network_can_be_copied_and_differentiated():
    network, y = stored("lista")
    network.compile(backend="eager")
    x = network(y, 1)
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        for other in (copy.deepcopy(network), pickle.loads(pickle.dumps(network))):
            assert torch.equal(other(y, 1), x)
    assert network(y.requires_grad_(), 1).requires_grad


def test_a_network_inside_the_callers_compiled_program_follows_its_matrix():
    network, y = stored("vamp_sbl")
    y = y.float()
    x, program = network(y, 1), torch.compile(lambda y: network(y, 1), backend="eager", fullgraph=True)
    with torch.autocast("cpu"):
        torch.testing.assert_close(program(y), x, atol=1e-4, rtol=0)
        network.A.neg_()
        torch.testing.assert_close(program(y), -x, atol=1e-4, rtol=0)
