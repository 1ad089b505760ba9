"""A fixed number of layers: what is trained, stored, compiled and exported."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from unfold.errors import InputError, require
from unfold.inputs import as_batch, as_tensor, require_finite, working_dtype
from unfold.layers.base import Job, Layer, states
from unfold.layers.slots import Slot
from unfold.machine.arithmetic import is_watched, plain_arithmetic
from unfold.machine.compilation import Compiled
from unfold.machine.devices import require_served
from unfold.machine.memory import chunk_size, require_memory
from unfold.machine.stamps import Stamp
from unfold.measurement import Measurement
from unfold.models import Facts
from unfold.network.export import write_program
from unfold.network.familiarity import Familiarity
from unfold.operators.base import Operator, lasting
from unfold.operators.structured import Composed, Kronecker, sensing
from unfold.solving.driver import iterate
from unfold.solving.result import Result, collect
from unfold.solving.shortcut import as_array, fused, screened
from unfold.solving.solution import Solution, Status, in_user_units


class Network(nn.Module):
    """`depth` layers that remember their problem: `net(y)` is the estimate of the signal.

    `A` is the sensing matrix that the layers are given and `true_A` the one that made the data; they differ under a
    mismatch, and are None if every vector had its own. `config` holds the settings of the run.
    """

    _place: Tensor  # follows the network from device to device

    def __init__(
        self,
        layers: Sequence[Layer],
        facts: Facts,
        config: dict[str, Any],
        A: Tensor | None = None,
        true_A: Tensor | None = None,
        dictionary: Kronecker | None = None,
    ) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.facts, self.config = facts, config
        self.depth, self.tied = config["layers"], config["model"]["tied"]
        self._A, self.true_A, self.dictionary = A, true_A, dictionary
        self.register_buffer("_place", torch.zeros(0), persistent=False)
        self._operator: tuple[Stamp, Operator] | None = None
        self._compiled: Compiled | None = None
        self._rehearsed: tuple[tuple, Stamp] | None = None  # what the last compiled call found

    @property
    def A(self) -> Tensor | None:
        return self._A

    @A.setter
    def A(self, value: Any) -> None:
        """A copy of `value` becomes both the layers' matrix and the true one."""
        A, shape = as_tensor(value, "A"), (self.facts.M, math.prod(self.facts.shape))
        require(not self.bound_to_matrix, "this network's A_t and B_t belong to its own matrix: train one for the new")
        require(A.shape == shape, f"this network's A must be {shape}, not {tuple(A.shape)}")
        require(self.facts.is_complex or not A.is_complex(), "A is complex, but the network was trained on real data")
        require(not A.requires_grad, "no gradient reaches a network's A: detach it")
        require_finite(A, "A")
        with torch.inference_mode(False):
            self._A = self.true_A = A.to("cpu", torch.complex64 if self.facts.is_complex else torch.float32, copy=True)

    @property
    def device(self) -> torch.device:
        return self._place.device

    @property
    def bound_to_matrix(self) -> bool:
        """Whether some weights belong to one matrix."""
        return any(isinstance(slot, Slot) and slot.bound_to == "matrix" for slot in self.modules())

    @property
    def bound_to_grid(self) -> bool:
        """Whether some weights belong to one layout of the coordinates."""
        return any(isinstance(slot, Slot) and slot.bound_to == "grid" for slot in self.modules())

    def on(self, device: torch.device) -> "Network":
        """This network if it is on `device`, and otherwise a copy that is."""
        if self.device == device:
            return self
        layers = copy.deepcopy(list(self.layers))
        return Network(layers, self.facts, self.config, self.A, self.true_A, self.dictionary).to(device)  # type: ignore[arg-type]

    def stack(self) -> list[Layer]:
        """The distinct layers: one if they are tied."""
        return cast(list[Layer], [*self.layers._modules.values()])

    def layer(self, position: int) -> Layer:
        return self.stack()[0 if self.tied else position]

    def checked_depth(self, layers: int | None) -> int:
        if layers is None:
            return self.depth
        require(isinstance(layers, Integral) and layers > 0, f"layers must be 1 or more, not {layers}")
        require(self.tied or layers <= self.depth, f"this untied network has {self.depth} layers, not {layers}")
        return int(layers)

    def operator(self, device: torch.device) -> Operator:
        """The matrix after the dictionary. It is kept, with all that derives from it, until either changes."""
        if self.A is None:
            raise InputError("this network has no matrix of its own: give --matrix, or call recover(A, y, method=net)")
        if torch.compiler.is_compiling():  # by the caller, whose program could not notice a change
            return self._behind(self.A, device)
        kept, sources = self._operator, [self.A, *(self.dictionary.factors if self.dictionary else ())]
        if kept is None or kept[1].device != device or not kept[0].holds(sources):
            if is_watched():
                return self._behind(self.A, device)
            with lasting():
                self._operator = kept = Stamp(sources), self._behind(self.A, device)
        return kept[1]

    def _behind(self, A: Tensor, device: torch.device) -> Operator:
        return sensing(A.to(device)[None], self.dictionary and self.dictionary.to(device))

    def __getstate__(self) -> dict[str, Any]:
        """A copy derives everything anew."""
        return super().__getstate__() | {"_operator": None, "_rehearsed": None}

    def measurement(self, y: Tensor, operator: Operator | None = None) -> Measurement:
        """y (batch, snapshots, M) with the network's own operator, and its noise variance if the layers need it."""
        operator, noise_var = (operator or self.operator(y.device)).to(y.dtype), None
        if self.layer(0).needs_noise_var:
            noise_var = torch.full((1, 1, 1), self.facts.noise_var, dtype=torch.float64, device=y.device)
        return Measurement(y, operator, noise_var, operator.inner if isinstance(operator, Composed) else None)

    def states(self, measurement: Measurement, depth: int, call: Callable = nn.Module.__call__) -> Iterator[Any]:
        return states(self.layer, measurement, depth, call)

    def estimate(self, y: Tensor, depth: int, operator: Operator | None = None) -> Tensor:
        """The signal from y (batch, snapshots, M), with no checks."""
        measurement = self.layer(0).prepare(self.measurement(y, operator))
        for state in self.states(measurement, depth):
            x = state.x
        return measurement.signal(x)

    def forward(self, y: Tensor, layers: int | None = None) -> Tensor:
        """The signal (..., N) from y (..., M), or (..., snapshots, M) if the network was trained on snapshots.

        `layers` stops early, or runs a tied network deeper. The result is on y's device and in its precision.
        """
        depth, y = self.checked_depth(layers), as_tensor(y, "y")
        if (x := self._by_kernel(y, depth)) is not None:
            return x
        batch, dtype, result_dtype = self._checked(y)
        if torch.compiler.is_compiling():
            with plain_arithmetic():
                x = self.estimate(batch.to(dtype), depth)
        else:
            x = self._by_layers(batch, dtype, depth)
        return x.to(y.device, result_dtype).reshape(*y.shape[:-1], *self.facts.shape)

    def _by_kernel(self, y: Tensor, depth: int) -> Tensor | None:
        """`forward` with next to no work around the kernel, or None if anything is out of the ordinary."""
        if torch.compiler.is_compiling() or self._compiled or (y.requires_grad and torch.is_grad_enabled()):
            return None
        facts, place = self.facts, self._place
        vector = (facts.snapshots, facts.M) if facts.snapshots > 1 else (facts.M,)
        if not (y.is_cpu and place.is_cpu and place.itemsize > 2 and y.shape[-len(vector) :] == vector and y.numel()):
            return None
        if y.dtype not in (
            (place.dtype.to_complex(), torch.cdouble) if facts.is_complex else (place.dtype, torch.double)
        ):
            return None
        if (kernel := fused(self.stack(), self.operator(y.device).to(y.dtype), depth)) is None:
            return None
        batch = y.numpy(force=True).reshape(-1, facts.snapshots, facts.M)
        require_memory(batch.nbytes * facts.N / facts.M, "the result")
        if not np.isfinite(batch).all() or (answers := kernel(batch, Job(depth, True))) is None:
            return None
        x = answers.x if self.dictionary is None else self._signal(torch.from_numpy(answers.x)).numpy()
        return torch.from_numpy(x.reshape(*y.shape[:-1], *facts.shape))

    def _signal(self, x: Tensor) -> Tensor:
        return x if self.dictionary is None else plain_arithmetic()(self.dictionary.to(x.device))(x)

    @plain_arithmetic()
    def _by_layers(self, y: Tensor, dtype: torch.dtype, depth: int) -> Tensor:
        if not (y.is_cuda and self._compiled):  # there it would make the host wait, for longer than the work takes
            require_finite(y, "y")
        require_memory(y[..., 0].numel() * self.facts.N * dtype.itemsize, "the result", y.device)
        tracked = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (y, *self.parameters()))
        size = max(len(y), 1) if tracked else self._chunk_size(dtype, len(y))
        estimate = self.estimate if tracked or self._compiled is None else self._compiled_estimate
        with torch.set_grad_enabled(tracked):
            if 0 < len(y) <= size:
                return estimate(y.to(self.device, dtype), depth)
            x = y.new_empty(*y.shape[:2], math.prod(self.facts.shape), dtype=dtype)
            for first in range(0, len(y), size):
                x[first : first + size] = estimate(y[first : first + size].to(self.device, dtype), depth)
            return x

    @torch.no_grad()
    @plain_arithmetic()
    def recover(self, y: Any, layers: int | None = None) -> Result:
        """What `net(y)` gives, as a `Result` like `unfold.recover`'s.

        A y that the network's matrix, units or noise level do not explain has the status "misfit".
        """
        given_y, facts, depth = y, self.facts, self.checked_depth(layers)
        batch, dtype, result_dtype = self._checked(y := as_tensor(y, "y"))
        require_finite(y, "y")
        size, operator = self._chunk_size(dtype), self.operator(self.device).to(dtype)
        familiarity = operator.kept(("familiarity", depth), self.stack(), lambda A: self._calibrated(A, depth, size))

        def solve_rows(rows: Tensor | slice) -> Solution:
            solution = self._solution(chunk := batch[rows].to(self.device, dtype), depth)
            return solution.flagged(familiarity.rejects(solution.x, chunk), Status.MISFIT)

        def at_once() -> dict[str, Any] | None:
            if not y.is_cpu or dtype != result_dtype or (kernel := fused(self.stack(), operator, depth)) is None:
                return None
            fields = screened(kernel, as_array(batch, dtype), Job(depth, True, facts.snapshots))
            if fields is not None:
                chunks = torch.from_numpy(fields["x"]).split(size), batch.to(dtype).split(size)
                fields["final"] &= ~torch.cat([*map(familiarity.rejects, *chunks)]).flatten().numpy()
            return fields

        result = collect(solve_rows, size, y, facts.snapshots > 1, facts.N, result_dtype, at_once)
        x = self._signal(torch.as_tensor(result.x)).reshape(*y.shape[:-1], *facts.shape)
        return result._replace(x=x.numpy() if y.is_cpu else x).like(given_y)

    def _solution(self, y: Tensor, depth: int) -> Solution:
        prepared = self.layer(0).prepare(self.measurement(y))
        return in_user_units(iterate(self.stack(), prepared, depth, True), prepared._replace(noise_var=None))

    def _calibrated(self, operator: Operator, depth: int, size: int) -> Familiarity:
        truth = operator if self.true_A is None else self._behind(self.true_A, self.device).to(operator.dtype)
        return Familiarity(self, truth, lambda y: torch.cat([self._solution(part, depth).x for part in y.split(size)]))

    def _checked(self, y: Tensor) -> tuple[Tensor, torch.dtype, torch.dtype]:
        """y as (batch, snapshots, M), the precision to work in, and that of the result."""
        facts = self.facts
        require_served(self.device, "the network")
        if y.is_complex() and not facts.is_complex:
            raise InputError("y is complex, but the network was trained on real data: train with problem.complex=true")
        batch = as_batch(y, facts.M, facts.snapshots > 1)
        if batch.shape[1] != facts.snapshots:  # or unrelated vectors would be pooled
            raise InputError(f"y must be (..., {facts.snapshots} snapshots, {facts.M}), but it is {tuple(y.shape)}")
        result_dtype = working_dtype(y, self._place, facts.is_complex)
        return batch, torch.promote_types(result_dtype, self._place.dtype), result_dtype

    def _chunk_size(self, dtype: torch.dtype, vectors: float = math.inf) -> int:
        cost = self.layer(0).workspace(self.facts.M, self.facts.N) * self.facts.snapshots * dtype.itemsize
        return chunk_size(cost, self.device, "one vector of this network", vectors)

    def _compiled_estimate(self, y: Tensor, depth: int) -> Tensor:
        """Compiled code reads what layers have derived from the matrix and their weights, but cannot renew it.

        So after any change to those, one vector takes the uncompiled path first.
        """
        operator, last = self.operator(y.device), self._rehearsed
        if last is None or last[0] != (operator, y.dtype, depth) or not last[1].holds(self.stack()):
            self.estimate(y[:1], depth)
            self._rehearsed = (operator, y.dtype, depth), Stamp(self.stack())
        assert self._compiled is not None
        x = self._compiled(self, y, depth, operator, variant=(y.device, y.dtype, depth))
        return x.clone() if x.is_cuda else x  # the next replay of a CUDA graph would overwrite it

    def compile(self, **options: Any) -> None:  # type: ignore[override]
        """From now on, run under `torch.compile(**options)` wherever no gradient is needed.

        If that fails, the network warns once and goes on uncompiled. `mode="reduce-overhead"` adds CUDA graphs. On a
        GPU, y is then not searched for NaN: such a vector's answer is NaN. A sequential pass is unrolled coordinate by
        coordinate, so `seq_vampire` takes minutes to compile at all but the smallest sizes.
        """
        self._compiled = Compiled(Network.estimate, **options)

    @torch.inference_mode(False)
    @plain_arithmetic()
    def export(self, path: str | Path) -> None:
        """Write a `torch.export` program that takes y (batch, M) and runs without this package."""
        facts, operator = self.facts, self.operator(self.device)

        def program(y: Tensor) -> Tensor:
            batch = y.reshape(-1, facts.snapshots, facts.M).to(torch.promote_types(y.dtype, self._place.dtype))
            return self.estimate(batch, self.depth, operator).to(y.dtype).reshape(*y.shape[:-1], *facts.shape)

        shape = (4, facts.snapshots, facts.M) if facts.snapshots > 1 else (4, facts.M)
        example = torch.ones(shape, dtype=torch.complex64 if facts.is_complex else torch.float32, device=self.device)
        write_program(self, program, example, Path(path).expanduser())
