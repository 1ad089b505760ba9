"""`Omp` as its kernel takes it."""

from functools import cached_property

import numpy as np

from unfold.algebra import in_double
from unfold.kernels import omp, tiles
from unfold.layers.base import Job
from unfold.operators.base import Operator, once

SMALL_GRAM = 2**27  # multiplications
VECTORS_PER_COLUMN = 1 / 32  # from which on a larger one costs less than the layer would


class FusedOmp:
    def __init__(self, operator: Operator) -> None:
        self.A, self.vectors = operator.normalised(True), 0
        assert self.A.unit is not None
        self.column_scale, self.sizes = (1 / self.A.unit[0, 0]).numpy(), (float(operator.M), float(operator.N), 0.0)

    @cached_property
    def columns(self) -> omp.Columns:
        dense = in_double(self.A.dense()[0])
        conjugate, gram = (each.resolve_conj().contiguous().numpy() for each in (dense.conj(), dense.T @ dense.conj()))
        return omp.Columns(conjugate, gram, self.column_scale)

    def __call__(self, y: np.ndarray, job: Job) -> tiles.Answers | None:
        M, N, self.vectors = self.A.M, self.A.N, self.vectors + len(y)
        if M * N * N > SMALL_GRAM and self.vectors < VECTORS_PER_COLUMN * N:
            return None
        columns = self.columns

        def solve(parts: np.ndarray, answers: tiles.Answers, first: int, last: int) -> None:
            task = job.limit, job.exact, job.noise_var, parts.view(y.dtype), answers.x.view(y.dtype), answers.figures
            omp.solve(columns, *task, first, last)

        return tiles.run(solve, y, N, (0, 0), 4 * y.shape[1] * M * N)


@once
def fused_omp(A: Operator) -> FusedOmp:
    return FusedOmp(A)
