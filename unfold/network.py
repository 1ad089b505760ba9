"""A fixed number of layers: what is trained, stored, compiled and exported."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from unfold.dictionary import Dictionary
from unfold.errors import InputError, require
from unfold.fast.runner import Runner
from unfold.inputs import as_batch, as_tensor, chunk_size, require_finite, working_dtype
from unfold.layers.base import Layer
from unfold.layers.m_step import Neighbours, Profile
from unfold.layers.slots import Delta
from unfold.limits import require_memory
from unfold.machine import plain_arithmetic
from unfold.matrix import Matrix
from unfold.measurement import Measurement
from unfold.models import Setting


class Network(nn.Module):
    """`depth` layers that remember their problem: `net(y)` is the estimate of the signal.

    `A` is the sensing matrix that the layers are given and `true_A` the one that made the data; they differ under a
    mismatch, and are None if every vector had its own. `config` holds the settings of the run.
    """

    _place: Tensor  # follows the network from device to device

    def __init__(
        self,
        layers: Sequence[Layer],
        setting: Setting,
        config: dict[str, Any],
        A: Tensor | None = None,
        true_A: Tensor | None = None,
        dictionary: Dictionary | None = None,
    ) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.setting, self.config = setting, config
        self.depth, self.tied = config["layers"], config["model"]["tied"]
        self.A, self.true_A, self.dictionary = A, true_A, dictionary
        self.register_buffer("_place", torch.zeros(0), persistent=False)
        self._matrices: dict[torch.device, tuple[Matrix, Dictionary | None]] = {}
        self._weights, self._workspace = list(self.parameters()), layers[0].workspace(setting.M, setting.N)
        self._runner = Runner(config.get("training", {}).get("cuda_graph", True))
        self.register_load_state_dict_post_hook(_forget_traces)

    @property
    def device(self) -> torch.device:
        return self._place.device

    @property
    def bound_to_matrix(self) -> bool:
        """Whether some weights belong to one matrix."""
        return any(isinstance(module, Delta) for module in self.modules())

    @property
    def bound_to_grid(self) -> bool:
        """Whether some weights belong to one layout of the coordinates."""
        return any(isinstance(module, Neighbours | Profile) for module in self.modules())

    def on(self, device: torch.device) -> "Network":
        """This network if it is on `device`, and otherwise a copy that is."""
        if self.device == device:
            return self
        layers = copy.deepcopy(list(self.layers))
        return Network(layers, self.setting, self.config, self.A, self.true_A, self.dictionary).to(device)  # type: ignore[arg-type]

    def layer(self, position: int) -> Layer:
        layer = self.layers[0 if self.tied else position]
        assert isinstance(layer, Layer)
        return layer

    def checked_depth(self, layers: int | None) -> int:
        if layers is None:
            return self.depth
        require(isinstance(layers, Integral) and layers > 0, f"layers must be 1 or more, not {layers}")
        require(self.tied or layers <= self.depth, f"this untied network has {self.depth} layers, not {layers}")
        return int(layers)

    def measurement(self, y: Tensor) -> Measurement:
        """y (batch, snapshots, M) with the network's own matrix, and its noise variance if the layers need it."""
        require(self.A is not None, "this network has no matrix of its own: call unfold.recover(A, y, method=net)")
        if y.device not in self._matrices:
            assert self.A is not None
            A, dictionary = self.A.to(y.device), self.dictionary and self.dictionary.to(y.device)
            self._matrices[y.device] = Matrix((dictionary.behind(A) if dictionary else A)[None]), dictionary
        matrix, dictionary = self._matrices[y.device]
        noise_var = None
        if self.layer(0).needs_noise_var:
            noise_var = torch.full((1, 1, 1), self.setting.noise_var, dtype=torch.float64, device=y.device)
        return Measurement(y, matrix.to(y.dtype), noise_var, dictionary)

    def states(self, measurement: Measurement, depth: int, call: Callable = nn.Module.__call__) -> Iterator[Any]:
        """The state after each layer, for a measurement that the first layer has prepared."""
        state = self.layer(0).init(measurement)
        for position in range(depth):
            state = call(self.layer(position), state, measurement)
            yield state

    def estimate(self, y: Tensor, depth: int) -> Tensor:
        """The signal from y (batch, snapshots, M), with no checks."""
        measurement = self.layer(0).prepare(self.measurement(y))
        for state in self.states(measurement, depth):
            x = state.x
        return measurement.signal(x)

    @plain_arithmetic()
    def forward(self, y: Tensor, layers: int | None = None) -> Tensor:
        """The signal (..., N) from y (..., M), or (..., snapshots, M) if the network was trained on snapshots.

        `layers` stops early, or runs a tied network deeper. The result is on y's device and in its precision.
        """
        setting, depth, y = self.setting, self.checked_depth(layers), as_tensor(y, "y")
        if y.is_complex() and not setting.is_complex:
            raise InputError("y is complex, but the network was trained on real data: train with problem.complex=true")
        batch = as_batch(y, setting.M, setting.snapshots > 1)
        if batch.shape[1] != setting.snapshots:  # or unrelated vectors would be pooled
            raise InputError(f"y must be (..., {setting.snapshots} snapshots, {setting.M}), but it is {tuple(y.shape)}")
        result_dtype, device = working_dtype(y, self._place, setting.is_complex), self.device
        dtype = torch.promote_types(result_dtype, self._place.dtype)
        if torch.compiler.is_compiling():
            return self.estimate(batch.to(dtype), depth).to(result_dtype).reshape(*y.shape[:-1], *setting.shape)
        if torch.is_inference_mode_enabled():  # what is derived from the matrix now may later serve a backward pass
            with torch.inference_mode(False), torch.no_grad():
                return self.forward(y, layers)

        # Looking at y makes the host wait for the GPU, which costs a compiled network more than its work.
        if not (y.is_cuda and self._runner.always_compile):
            require_finite(y, "y")
        tracked = torch.is_grad_enabled() and (y.requires_grad or any(p.requires_grad for p in self._weights))
        if tracked:  # the weights may be about to change
            _forget_traces(self)
        cost = self._workspace * batch.shape[1] * dtype.itemsize
        size = max(len(batch), 1) if tracked else chunk_size(cost, device, "one vector of this network")

        def solve(first: int) -> Tensor:
            chunk = batch[first : first + size].to(device, dtype)
            return (
                self.estimate(chunk, depth)
                if tracked
                else self._runner(self.estimate, chunk, depth, len(batch) - first)
            )

        if 0 < len(batch) <= size:
            x = solve(0).to(y.device, result_dtype)
        else:
            require_memory(batch[..., 0].numel() * math.prod(setting.shape) * dtype.itemsize, "the result", y.device)
            x = batch.new_empty(*batch.shape[:2], math.prod(setting.shape), dtype=result_dtype)
            for first in range(0, len(batch), size):
                x[first : first + size] = solve(first)
        return x.reshape(*y.shape[:-1], *setting.shape)

    def compile(self, *args: Any, **options: Any) -> None:
        """Compile the whole network from its second call on, not only once a job is long enough to repay that.

        On a GPU, y is then not searched for NaN: such a vector's answer is NaN.
        """
        self._runner = Runner(self._runner.may_capture, always_compile=True)

    def export(self, path: str | Path) -> None:
        """Write a `torch.export` program that takes y (batch, M) and runs without this package."""
        setting = self.setting
        shape = (4, setting.snapshots, setting.M) if setting.snapshots > 1 else (4, setting.M)
        y = torch.ones(shape, dtype=torch.complex64 if setting.is_complex else torch.float32, device=self.device)
        require(not Path(path).exists(), f"{path} already exists and is never overwritten")
        self(y)  # what derives from the matrix is computed now, and exported as constants
        torch.export.save(torch.export.export(self, (y,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)), path)

    def _apply(self, *args: Any, **options: Any) -> "Network":
        _forget_traces(self)
        return super()._apply(*args, **options)


def _forget_traces(network: Network, _: Any = None) -> None:
    network._runner = copy.copy(network._runner)  # a copy starts afresh
