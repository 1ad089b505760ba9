"""What a GPU needs, as far as a CPU can check it."""

import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from support import QUICK, small_problem
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import unfold
from unfold.layers.parts import sequential
from unfold.machine import memory
from unfold.machine.devices import pick_device
from unfold.models import MODELS
from unfold.training import ranks, run, step, summary
from unfold.training.resuming import stored_config

STOPPED = Path(__file__).parent / "checkpoints/version-1/stopped/lamp_sbl"
WAITING = ("_local_scalar_dense", "nonzero", "equal", "masked_select", "_linalg_eigh", "_linalg_svd", "_linalg_check")
GIB = 2**30


class Recording(TorchDispatchMode):
    """Like a CUDA graph, it holds one call's kernels and the tensors that they read, and none of the Python."""

    def __init__(self, function):
        super().__init__()
        self.kernels = []
        with self:
            self.output = function()

    def __torch_dispatch__(self, kernel, _, arguments=(), options=None):
        assert not kernel.__name__.startswith(WAITING), f"{kernel} waits for the GPU"
        assert not (kernel.__name__.startswith("lift_fresh") and arguments[0].dim()), "data is copied from the host"
        result = kernel(*arguments, **options or {})
        self.kernels.append((kernel, (arguments, options or {}), result))
        return result

    @torch.no_grad()
    def __call__(self):
        renewed = {}
        for kernel, given, result in self.kernels:
            arguments, options = tree_map_only(torch.Tensor, lambda old: renewed.get(id(old), old), given)
            renewed.update(zip(map(id, tree_leaves(result)), tree_leaves(kernel(*arguments, **options))))
        return renewed[id(self.output)]


CASES = [(model, {}, {}) for model in MODELS] + [
    ("lamp_sbl", {"profile": True, "neighbours": 1}, {"dictionary": "dft", "snapshots": 2}),
    ("vamp_sbl", {"hidden": 4, "tied": True}, {"exact_count": True}),
]


@pytest.mark.parametrize(("model", "options", "changes"), CASES)
def test_a_replayed_step_trains_like_eager_ones(model, options, changes, monkeypatch):
    recordings, take = [], step.Step.take

    def capture(function, _):
        function()
        recordings.append(Recording(function))
        return recordings[-1]

    def graphed_take(self, *arguments):
        self.graphed = True
        return take(self, *arguments)

    def last_weights(out):
        """As the steps left them: the trained network holds only each stage's best."""
        seen = []
        monkeypatch.setattr(step.Step, "restore", lambda self, _: seen.append(self.optimizer.state))
        network = unfold.train(model, small_problem(m=4, n=6, activity=0.3, **changes), out=out, **settings)
        return network.state_dict(), [list(state.values()) for state in seen]

    settings = QUICK | options | {"layers": 2, "steps": 2, "joint_steps": 3, "lr": 0.01, "device": "cpu"}
    monkeypatch.setattr(summary, "_draw", lambda *_: None)
    monkeypatch.setattr(sequential, "is_watched", lambda: True)  # Numba's kernels pass torch by; a GPU's do not
    eager = last_weights("eager")
    monkeypatch.setattr(step, "capture", capture)
    monkeypatch.setattr(step.Step, "take", graphed_take)
    torch.testing.assert_close(last_weights("replayed"), eager, atol=0, rtol=0)
    assert len(recordings) == 3 and any(moments["exp_avg"].any() for moments in eager[1][-1])


def test_a_resumed_run_compiles_no_svd_into_its_step(monkeypatch):
    graphs, compile = [], torch.compile
    backend = lambda graph, _: graphs.append(graph.code) or graph  # noqa: E731
    monkeypatch.setattr(torch, "compile", lambda function, **options: compile(function, backend=backend, **options))
    config = stored_config(shutil.copytree(STOPPED, "run"))
    config.resume, config.training.compile = "run", True
    weights = run.run(config, quiet=True).state_dict()
    assert graphs and not any("linalg_eigh" in code or "linalg.eigh" in code for code in graphs)
    torch.testing.assert_close(weights, torch.load("run/final_weights.pt"), atol=1e-4, rtol=0)


def test_a_resumed_run_trusts_no_score_from_another_validation_set():
    config = stored_config(shutil.copytree(STOPPED, "run"))
    state = torch.load("run/state.ckpt")
    state["progress"]["best_score"] = -1000.0
    torch.save(state, "run/state.ckpt")
    config.resume = "run"
    weights = run.run(config, quiet=True).state_dict()
    torch.testing.assert_close(weights, torch.load("run/final_weights.pt"), atol=1e-4, rtol=0)


@pytest.fixture
def cards(monkeypatch):
    """Three cards of 24 GiB, whose tensors take all but 1 GiB. Returns a function that changes an answer of torch's."""

    def answer(**values):
        for name, value in values.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)

    answer(is_available=True, device_count=3, current_device=0, get_device_capability=(8, 6))
    answer(get_arch_list=["sm_75", "sm_80", "sm_90a", "sm_100", "compute_100"])
    answer(mem_get_info=(GIB // 2, 24 * GIB), memory_reserved=23 * GIB, memory_allocated=45 * GIB // 2)
    return answer


def test_live_tensors_are_not_free_memory(cards):
    assert memory.available_memory("cuda:0") == GIB
    for cost in (1000, 10**7):
        assert GIB // 16 < cost * memory.chunk_size(cost, torch.device("cuda", 0), "a vector") <= GIB // 4


@pytest.mark.parametrize(("capability", "usable"), [((7, 0), False), ((7, 5), True), ((8, 6), True), ((12, 0), True)])
def test_a_card_that_torch_has_no_kernels_for_is_passed_over(cards, capability, usable):
    cards(get_device_capability=capability)
    assert pick_device("auto").type == ("cuda" if usable else "cpu")
    if not usable:
        with pytest.raises(unfold.InputError, match="no kernels"):
            pick_device("cuda")


def test_ranks_take_the_cards_from_the_named_one_on(cards, monkeypatch):
    monkeypatch.setattr("__main__.__file__", "train.py", raising=False)  # pytest's workers have no script

    monkeypatch.setattr(ranks, "_fabric", fabric := Mock())

    def taken(device):
        ranks.Ranks(device, 2)
        return fabric.call_args.args[2]

    assert taken("cuda:1") == [1, 2] and taken("auto") == [0, 1]
    with pytest.raises(unfold.InputError, match="cuda:3 is not available"):
        taken("cuda:2")


def test_another_kind_of_device_is_named():
    network = unfold.load(STOPPED.parents[1] / "lista.ckpt")
    with pytest.raises(unfold.InputError, match="y is on meta"):
        unfold.recover(network.A, torch.ones(6, device="meta"))
    with pytest.raises(unfold.InputError, match="the network is on meta"):
        network.to("meta")(torch.ones(6))
