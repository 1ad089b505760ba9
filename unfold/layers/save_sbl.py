"""SAVE-SBL: space-alternating variational estimation (Thomas and Slock, 2018)."""

from typing import NamedTuple

import torch
from torch import Tensor

from unfold.algebra import product, squared_norm
from unfold.layers.base import Layer
from unfold.layers.parts.m_step import Start, em_prior_var, em_variance
from unfold.measurement import Measurement

BLOCK = 32


class SaveState(NamedTuple):
    x: Tensor
    x_var: Tensor
    prior_var: Tensor
    noise_var: Tensor
    residual: Tensor


class SaveSbl(Layer):
    """One mean-field pass, x_k = gamma S_k a_k^H (y - A x + a_k x_k) for k = 1..N in turn, then the EM updates.

    Such a pass is a Gauss-Seidel step, so a block of coordinates takes one triangular solve.
    """

    def __init__(self, start: str = "data") -> None:
        super().__init__()
        self.start = Start(start)

    def prepare(self, measurement: Measurement) -> Measurement:
        return self.start(measurement)

    def init(self, measurement: Measurement) -> SaveState:
        ones = measurement.full(1.0, measurement.operator.N)
        return SaveState(measurement.zeros(), ones, ones, measurement.full(1.0), measurement.y)

    def forward(self, state: SaveState, measurement: Measurement) -> SaveState:
        operator, residual = measurement.operator, state.residual
        ridge = state.noise_var / state.prior_var
        blocks = []
        for A, x, block_ridge in zip(*(part.split(BLOCK, -1) for part in (operator.dense(), state.x, ridge))):
            system = (A.mT @ A.conj()).repeat(x.shape[0] // len(A), 1, 1)  # transposed, as vectors are rows
            system.diagonal(dim1=1, dim2=2).add_(block_ridge.squeeze(1))
            gradient = product(A.mH, residual) - block_ridge * x
            step = torch.linalg.solve_triangular(system, gradient, upper=True, left=False)
            residual = residual - product(A, step)
            blocks.append(x + step)
        x = torch.cat(blocks, -1)
        x_var = state.noise_var / (operator.column_energy() + ridge)
        noise_var = em_variance(squared_norm(residual) + product(operator.column_energy(), x_var), operator.M)
        if measurement.noise_var is not None:  # only a floor: a small noise variance from the start stalls the passes
            noise_var = torch.maximum(noise_var, measurement.known_noise_var())
        return SaveState(x, x_var, em_prior_var(x, x_var), noise_var, residual)

    def variances(self, state: SaveState, measurement: Measurement) -> tuple[Tensor, Tensor]:
        return state.x_var, state.noise_var

    def workspace(self, M: int, N: int) -> int:
        return super().workspace(M, N) + 2 * BLOCK**2
