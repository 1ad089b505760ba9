"""What a report compares. Each gives estimates for a batch, at some iterations."""

import copy
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

from torch import Tensor

from unfold.errors import require
from unfold.layers.base import Layer
from unfold.layers.seq_vampire import SequentialVampire
from unfold.machine.memory import require_memory
from unfold.methods import TOLD_THE_PRIOR, solver
from unfold.models import Facts
from unfold.network.checkpoint import load
from unfold.network.network import Network
from unfold.problems.source import Batch, Source
from unfold.recovery import default
from unfold.settings.config import SweepConfig
from unfold.settings.paths import PRETRAINED

NOT_ITERATIVE = 0  # the iteration under which a single answer is reported
HERE = "on this problem"
# Enough for each method to reach its best on ordinary problems.
ITERATIONS = {"amp_sbl": 60, "save_sbl": 40, "uamp_sbl": 100, "em_sbl": 30, "mackay_sbl": 20, "vamp": 30, "amp": 40}
ITERATIONS |= {"ep": 10, "vampire": 10, "seq_vampire": 10, "ista": 1000, "fista": 300, "lmmse": 1}


class Estimate(NamedTuple):
    signal: Tensor
    x: Tensor | None  # its coefficients, if the method has them


class Knowledge(NamedTuple):
    """What a method has beside y and A."""

    told: tuple[str, ...] = ()  # true facts, of "prior", "noise", "count" (of the non-zeros) and "support"
    trained: str = ""  # HERE, or how its training differed from this problem


class Contender:
    """A method with one answer; subclasses may have one for each of several `iterations`."""

    is_bound = False
    may_stop_early = False  # whether validation data choose its iteration
    label: str
    iterations = [NOT_ITERATIVE]
    multiplications: list[int] | None = None  # per vector, up to each iteration

    def workspace(self, M: int, N: int) -> int:
        return Layer().workspace(M, N)

    def knowledge(self, problem: Source) -> Knowledge:
        return Knowledge()

    def estimates(self, batch: Batch) -> Iterator[Estimate]:
        raise NotImplementedError


class Layers(Contender):
    """A network, or a classical solver as a tied one. A layer counts as `stride` iterations on the report's axis."""

    def __init__(self, label: str, network: Network, depth: int, every: int = 1, stride: int = 1) -> None:
        self.label, self.network, self.depth = label, network, depth
        self.read = [layer for layer in range(1, depth + 1) if layer * stride % every == 0 or layer == depth]
        self.iterations = [layer * stride for layer in self.read]
        M, N = network.facts.M, network.facts.N
        costs = list(accumulate(network.layer(position).multiplications(M, N) for position in range(depth)))
        self.multiplications = [costs[layer - 1] for layer in self.read]

    def workspace(self, M: int, N: int) -> int:
        return self.network.layer(0).workspace(M, N)

    def knowledge(self, problem: Source) -> Knowledge:
        def holds(name: str, truth: object) -> bool:
            parts = self.network.layer(0).modules()
            return problem.sparse and truth is not None and any(vars(part).get(name) == truth for part in parts)

        told = {
            "prior": holds("prior", problem.facts.prior),
            "noise": self.network.layer(0).needs_noise_var,
            "count": holds("count", problem.facts.non_zeros),
        }
        return Knowledge(tuple(fact for fact in told if told[fact]), _training_of(self.network, problem))

    def estimates(self, batch: Batch) -> Iterator[Estimate]:
        measurement, read = batch.seen_by(self.network.layer(0)), set(self.read)
        for layer, state in enumerate(self.network.states(measurement, self.depth), 1):
            if layer in read:
                yield estimate_from(measurement.coefficients(state.x), batch)


class Recover(Contender):
    """`unfold.recover` with no options, or its search alone."""

    SOLVERS = {"recover": default.solve, "search": default.search_alone}

    def __init__(self, label: str, method: str = "recover") -> None:
        self.label, self.solve = label, self.SOLVERS[method]

    def estimates(self, batch: Batch) -> Iterator[Estimate]:
        yield estimate_from(self.solve(batch.measurement, None).x.to(batch.measurement.y.dtype), batch)


def _training_of(network: Network, problem: Source) -> str:
    if "problem" not in network.config:
        return ""
    old, new = network.config["problem"], vars(problem.config)
    signals = network.facts.fingerprint or old["signal"], problem.facts.fingerprint or new["signal"]
    if signals[0] != signals[1] or (old["name"] == "mixture") != (new["name"] == "mixture"):
        return "on other signals"
    changes = [f"{key}={old[key]}" for key in vars(SweepConfig()) if old[key] != new[key]]
    return f"at {' '.join(changes)}" if changes else HERE


def estimate_from(x: Tensor, batch: Batch) -> Estimate:
    dictionary = batch.measurement.dictionary
    return Estimate(dictionary(x) if dictionary else x, x)


def untrained(
    method: str | Layer,
    facts: Facts,
    prior_is_true: bool,
    iterations: int | None = None,
    label: str | None = None,
    every: int = 1,
    stride: int = 1,
    **options: Any,
) -> Layers:
    """A classical solver, told the prior if it takes one. VAMP tunes its own where the signals have no known prior."""
    for name, value in {"iterations": iterations or 1, "every": every, "stride": stride}.items():
        require(isinstance(value, int) and value > 0, f"{name} must be 1 or more, not {value}")
    named = isinstance(method, str) and method != "pretrained"
    require(named or not options, f"{label} takes no option {', '.join(options)}")
    if isinstance(method, Layer):
        layer, depth = copy.deepcopy(method), 30
    elif method == "pretrained":
        layer, depth = load(PRETRAINED / "vamp_sbl.ckpt").layer(0), 20
    else:
        if method in TOLD_THE_PRIOR and (prior_is_true or method != "vamp"):
            options.setdefault("prior", facts.prior)
        options = {key: value for key, value in options.items() if value is not None}
        layer = solver(method, facts.is_complex, **options)
        depth = ITERATIONS.get(method, max(1, min(facts.M, facts.N) // 2))
        if isinstance(layer, SequentialVampire):
            depth = depth * facts.N // layer.schedule.length(facts.N)
    depth = iterations or depth
    require_memory(depth * (100 + 1000 / every), f"a report on {depth:,} iterations")  # its lists and rows, at least
    network = Network([layer], facts, {"layers": depth, "model": {"tied": True}})
    contender = Layers(label or str(method), network, depth, every, stride)
    contender.may_stop_early = True
    return contender
