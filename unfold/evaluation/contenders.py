"""What a report compares. Each gives estimates for a batch, at some iterations."""

from collections.abc import Callable, Iterator
from itertools import compress
from typing import Any, NamedTuple

from torch import Tensor

from unfold.layers.base import Layer, states
from unfold.machine.memory import require_memory
from unfold.network.network import Network
from unfold.problems.source import Batch, Source
from unfold.recovery import default
from unfold.settings.config import SweepConfig

NOT_ITERATIVE = 0  # the iteration under which a single answer is reported
HERE = "on this problem"
CHECKPOINT = "checkpoint"  # the label of the network under test


class Estimate(NamedTuple):
    signal: Tensor
    x: Tensor | None  # its coefficients, if the method has them
    multiplications: Tensor | int = 0  # per vector so far, if they are counted


class Contender:
    """A method with one answer; subclasses may have one for each of several `iterations`."""

    is_bound = False
    may_stop_early = False  # whether validation data choose its iteration
    label: str
    told: tuple[str, ...] = ()  # true facts beside y and A, of "prior", "noise", "count" (of non-zeros) and "support"
    trained = ""  # HERE, or how its training differed from this problem
    iterations = [NOT_ITERATIVE]

    def workspace(self, M: int, N: int) -> int:
        return Layer().workspace(M, N)

    def estimates(self, batch: Batch) -> Iterator[Estimate]:
        raise NotImplementedError


class Layers(Contender):
    """A network's layers or a solver's one, repeated. A layer counts as `stride` iterations on the report's axis."""

    may_stop_early = True

    def __init__(
        self, label: str, layer_at: Callable[[int], Layer], depth: int, problem: Source, every: int = 1, stride: int = 1
    ) -> None:
        require_memory(depth * (100 + 1000 / every), f"a report on {depth:,} iterations")  # its lists and rows
        self.label, self.layer_at, self.told = label, layer_at, facts_told(layer_at(0), problem)
        self.read = [layer for layer in range(1, depth + 1) if layer * stride % every == 0 or layer == depth]
        self.iterations = [layer * stride for layer in self.read]

    def workspace(self, M: int, N: int) -> int:
        return self.layer_at(0).workspace(M, N)

    def estimates(self, batch: Batch) -> Iterator[Estimate]:
        measurement, read = batch.seen_by(self.layer_at(0)), set(self.read)
        sizes = batch.measurement.operator.M, measurement.operator.N
        spent: Tensor | int = 0
        last: tuple[Any, Any] = None, None
        for position, state in enumerate(states(self.layer_at, measurement, self.read[-1])):
            spent = spent + self.layer_at(position).multiplications_after(*last, *sizes)
            last = self.layer_at(position), state
            if position + 1 in read:
                yield estimate_from(measurement.coefficients(state.x), batch)._replace(multiplications=spent)


class Trained(Layers):
    def __init__(self, label: str, network: Network, problem: Source) -> None:
        super().__init__(label, network.layer, network.depth, problem)
        self.trained, self.may_stop_early = _training_of(network, problem), False


class Recover(Contender):
    """`unfold.recover` with no options, or its search alone."""

    SOLVERS = {"recover": default.solve, "search": default.search_alone}

    def __init__(self, label: str, method: str) -> None:
        self.label, self.solve = label, self.SOLVERS[method]

    def estimates(self, batch: Batch) -> Iterator[Estimate]:
        yield estimate_from(self.solve(batch.measurement, None).x.to(batch.measurement.y.dtype), batch)


def facts_told(layer: Layer, problem: Source) -> tuple[str, ...]:
    def holds(name: str, truth: object) -> bool:
        return problem.sparse and truth is not None and any(vars(part).get(name) == truth for part in layer.modules())

    prior, count = holds("prior", problem.facts.prior), holds("count", problem.facts.non_zeros)
    return tuple(compress(("prior", "noise", "count"), (prior, layer.needs_noise_var, count)))


def _training_of(network: Network, problem: Source) -> str:
    old, new = network.config["problem"], vars(problem.config)
    signals = network.facts.fingerprint or old["signal"], problem.facts.fingerprint or new["signal"]
    if signals[0] != signals[1] or (old["name"] == "mixture") != (new["name"] == "mixture"):
        return "on other signals"
    changes = [f"{key}={old[key]}" for key in vars(SweepConfig()) if old[key] != new[key]]
    return f"at {' '.join(changes)}" if changes else HERE


def estimate_from(x: Tensor, batch: Batch) -> Estimate:
    dictionary = batch.measurement.dictionary
    return Estimate(dictionary(x) if dictionary else x, x)
