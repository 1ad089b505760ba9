"""Inference that speeds itself up: compiled once a long job repays that, and graphed where launches dominate."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from unfold.fast.compilation import can_compile
from unfold.fast.graphs import capture

Estimator = Callable[[Tensor, int], Tensor]

COMPILE_AFTER_SECONDS = {"cpu": 120.0, "cuda": 30.0}  # of eager work, done or in sight; compiling takes about 30 s
GRAPH_AFTER_CALLS = 3  # with one shape
GRAPH_UP_TO_ENTRIES = 2**19  # of y; beyond that, the GPU is slower than the launches
MOST_GRAPHS = 8


class Runner:
    """Calls `estimator(y, depth)` without gradients, by the fastest means that has paid off so far."""

    def __init__(self, may_capture: bool, always_compile: bool = False) -> None:
        self.may_capture, self.always_compile = may_capture, always_compile
        self.compiled: dict[tuple, Estimator] = {}
        self.graphs: dict[tuple, tuple[Tensor, Callable[[], Tensor]]] = {}
        self.calls: Counter[tuple] = Counter()
        self.seconds: dict[tuple, float] = defaultdict(float)
        self.lock = threading.Lock()  # a graph has one input and one output buffer

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts afresh: compiled code and graphs belong to the original's tensors."""
        return Runner, (self.may_capture, self.always_compile)

    def __call__(self, estimator: Estimator, y: Tensor, depth: int, remaining: int) -> Tensor:
        """`remaining` counts the vectors of this job that are still to do, y's among them."""
        shape = (depth, y.dtype, y.shape)
        if shape in self.graphs:
            source, replay = self.graphs[shape]
            with self.lock:
                source.copy_(y)
                return replay().clone()

        with torch.no_grad():
            x = self._run(estimator, y, depth, remaining)
            small = y.is_cuda and y.numel() <= GRAPH_UP_TO_ENTRIES and len(self.graphs) < MOST_GRAPHS
            if small and self.may_capture and not torch.cuda.is_current_stream_capturing():
                self.calls[shape] += 1
                if self.calls[shape] == GRAPH_AFTER_CALLS:
                    function = self.compiled.get(_kind(y, depth), estimator)
                    with torch.cuda.device(y.device):
                        source = y.clone()
                        self.graphs[shape] = source, capture(lambda: function(source, depth))
        return x

    def _run(self, estimator: Estimator, y: Tensor, depth: int, remaining: int) -> Tensor:
        kind = _kind(y, depth)
        if kind in self.compiled:
            return self.compiled[kind](y, depth)
        first, started = kind not in self.seconds, time.perf_counter()
        x = estimator(y, depth)  # the first call also computes what the compiler then takes as constants
        spent = 0.0 if first else time.perf_counter() - started
        self.seconds[kind] += spent
        long = self.seconds[kind] + spent * (remaining / len(y) - 1) > COMPILE_AFTER_SECONDS[y.device.type]
        # Inductor writes no code for complex numbers.
        if (self.always_compile or (long and not y.is_complex())) and can_compile(y.device):
            self.compiled[kind] = torch.compile(estimator)
        return x


def _kind(y: Tensor, depth: int) -> tuple:
    return depth, y.dtype, y.shape[1:], len(y) == 1
