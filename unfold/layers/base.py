"""What every layer provides."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor, nn

from unfold.algebra import squared_norm
from unfold.measurement import Measurement
from unfold.operators.base import Operator


class Job(NamedTuple):
    """What a kernel is asked for."""

    limit: int  # iterations
    exact: bool  # whether every vector runs them all
    copies: int = 0  # of each vector's variances and probabilities: none, one, or one for each snapshot
    noise_var: np.ndarray = np.empty(0)  # in double precision: none, one, or one for each vector
    incidental: bool = False  # whether it is our own job, not the user's: then it never counts as large


class Fused(Protocol):
    """Layers and an operator, made ready for a kernel."""

    sizes: tuple[float, float, float]  # the measurements, N and the rank
    column_scale: np.ndarray  # from the layers' x to the user's

    def __call__(self, y: np.ndarray, job: Job) -> Any:
        """`kernels.tiles.Answers` to the user's y, or None if so small a job is not worth waiting for the compiler."""


class Layer(nn.Module):
    """One iteration of a solver. A new layer needs only `init` and `forward`.

    Its state is a named tuple with a field `x` of shape (batch, snapshots, N). Every tensor in it leads with the
    batch axis. A layer mutates nothing and never reads a tensor's value in Python, so that it can be differentiated,
    compiled, captured in a CUDA graph and exported.
    """

    needs_noise_var = False
    noise_only_stops = False  # then a given number of iterations needs no noise variance
    max_iterations = 300  # when each vector stops by its own rule
    tolerance = 1e-7  # of ||x_new - x||^2 / ||x||^2

    def prepare(self, measurement: Measurement) -> Measurement:
        """Scale or rotate the problem, once, before `init`."""
        return measurement

    def init(self, measurement: Measurement) -> Any:
        """The state before the first iteration."""
        raise NotImplementedError

    def forward(self, state: Any, measurement: Measurement) -> Any:
        """The state after one more iteration."""
        raise NotImplementedError

    def variances(self, state: Any, measurement: Measurement) -> tuple[Tensor | None, Tensor | None]:
        """The posterior variance of x and the noise variance, where the method has them."""
        return None, measurement.noise_var

    def nonzero(self, state: Any) -> Tensor | None:
        """The probability that each entry is not zero, as (batch, 1, N), where the method has it."""
        return None

    def budget(self, N: int, iterations: int | None) -> tuple[int, bool]:
        """The most iterations to run, given those that the user asked for, and whether all vectors run them all."""
        return iterations or self.max_iterations, iterations is not None

    def settled(self, before: Any, after: Any, measurement: Measurement) -> Tensor:
        """Which vectors may stop, as (batch, 1, 1)."""
        return squared_norm(after.x - before.x) <= self.tolerance * squared_norm(after.x)

    def fused(self, layers: Sequence["Layer"], A: Operator) -> Fused | None:
        """A CPU kernel that does the work of `prepare` and of these layers, of which this is the first."""
        return None

    def workspace(self, M: int, N: int) -> int:
        """Numbers held per vector and snapshot while the layer runs, roughly."""
        return 12 * N + 8 * M

    def multiplications(self, M: int, N: int) -> int:
        """Multiplications per vector in this layer's matrix operations."""
        return 2 * M * N

    def multiplications_after(self, last: "Layer | None", state: Any, M: int, N: int) -> Tensor | int:
        """The same on average over a batch, if that depends on the layer before and on the state that it left."""
        return self.multiplications(M, N)


def states(
    layer_at: Callable[[int], Layer], measurement: Measurement, depth: int, call: Callable = nn.Module.__call__
) -> Iterator[Any]:
    """The state after each layer, for a measurement that the first layer has prepared."""
    measurement = measurement.in_one_precision()
    state = layer_at(0).init(measurement)
    for position in range(depth):
        state = call(layer_at(position), state, measurement)
        yield state
