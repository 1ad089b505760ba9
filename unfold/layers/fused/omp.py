"""`Omp` as its kernel takes it."""

import numpy as np

from unfold.algebra import in_double
from unfold.kernels import omp, tiles
from unfold.layers.base import Job
from unfold.operators.base import Operator, once


class FusedOmp:
    def __init__(self, operator: Operator) -> None:
        A = operator.normalised(True)
        assert A.unit is not None
        dense, self.column_scale = in_double(A.dense()[0]), (1 / A.unit[0, 0]).numpy()
        arrays = (each.resolve_conj().contiguous().numpy() for each in (dense.conj(), dense.T @ dense.conj()))
        self.columns, self.sizes = (
            omp.Columns(next(arrays), next(arrays), self.column_scale),
            (float(A.M), float(A.N), 0.0),
        )

    def __call__(self, y: np.ndarray, job: Job) -> tiles.Answers | None:
        def solve(parts: np.ndarray, answers: tiles.Answers, first: int, last: int) -> None:
            task = job.limit, job.exact, job.noise_var, parts.view(y.dtype), answers.x.view(y.dtype), answers.figures
            omp.solve(self.columns, *task, first, last)

        return tiles.run(solve, y, len(self.column_scale), (0, 0), 4 * y.shape[1] * self.columns.conjugate.size)


@once
def fused_omp(A: Operator) -> FusedOmp:
    return FusedOmp(A)
