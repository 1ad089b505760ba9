"""What training and evaluation draw from, and what they get."""

from collections.abc import Iterator
from numbers import Integral
from typing import NamedTuple

import torch
from torch import Tensor

from unfold.algebra import energy, in_double, rows_of
from unfold.errors import require
from unfold.layers.base import Layer
from unfold.measurement import Measurement
from unfold.models import Facts
from unfold.operators.structured import Kronecker
from unfold.problems import seeds
from unfold.settings.config import ProblemConfig


class Batch(NamedTuple):
    measurement: Measurement
    signal: Tensor  # (batch, snapshots, N)
    x: Tensor | None  # its sparse coefficients, if it was made from them
    true_A: Tensor  # the sensing matrix that made y
    noise_var: Tensor
    groups: int = 1  # runs of vectors whose errors are comparable
    example: Tensor | None = None  # which of the user's examples each signal is

    def rows(self, rows: slice) -> "Batch":
        parts = (rows_of(part, rows) for part in (self.signal, self.x, self.true_A, self.noise_var))
        return Batch(self.measurement.rows(rows), *parts)  # type: ignore[arg-type]

    def seen_by(self, layer: Layer) -> Measurement:
        """The measurement as `layer` prepares it, with the noise variance if it must be told."""
        told = self.measurement._replace(noise_var=self.noise_var)
        return layer.prepare(told if layer.needs_noise_var else self.measurement)


class Source:
    """What training and evaluation need of a problem."""

    facts: Facts
    A: Tensor | None = None  # the sensing matrix that solvers are given, if there is a fixed one
    true_A: Tensor | None = None
    dictionary: Kronecker | None = None
    capturable = False  # whether `draw` can be replayed in a CUDA graph
    sparse = True  # whether signals are made from sparse coefficients with the prior in `facts`
    matrix_per_batch = False  # whether the vectors of a batch share a matrix that is drawn with them
    largest_batch = 2**40

    def __init__(self, config: ProblemConfig, seed: int) -> None:
        require(isinstance(seed, Integral) and seed >= 0, f"seed must be a whole number from 0 on, not {seed!r}")
        self.config, self.seed = config, int(seed)

    def draw(self, count: int, generator: torch.Generator, stream: str = seeds.TRAIN) -> Batch:
        raise NotImplementedError

    def batches(self, stream: str, total: int, size: int, device: torch.device | str = "cpu") -> Iterator[Batch]:
        """`total` vectors of one stream, `size` at a time. The same arguments give the same vectors."""
        size = min(size, self.largest_batch)
        for round, first in enumerate(range(0, total, size)):
            yield self.draw(min(size, total - first), seeds.generator_of(self.seed, stream, round, device), stream)

    def examples(self, count: int, device: torch.device | str = "cpu") -> Tensor:
        """Training signals, to fit statistics to."""
        return torch.cat([batch.signal for batch in self.batches(seeds.CALIBRATION, count, 250, device)])

    def mean_energy(self) -> Tensor:
        """E|x_n|^2 of the training signals, with x = D^H signal."""
        examples = in_double(self.examples(2000))
        return energy(self.dictionary.H(examples) if self.dictionary else examples).mean((0, 1))
