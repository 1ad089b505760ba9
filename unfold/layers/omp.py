"""Orthogonal matching pursuit, simultaneous over the snapshots."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from unfold.algebra import energy, epsilon, squared_norm
from unfold.formulas.omp import blows_up, is_explained
from unfold.layers.base import Fused, Layer
from unfold.measurement import Measurement
from unfold.operators.base import Operator

MOST_GRAM_ROWS = 4096  # or the kernel's Gram matrix would dwarf A
TRUSTED_ERROR = 0.01  # of ||x||^2


class OmpState(NamedTuple):
    x: Tensor
    fit: Tensor  # least squares on the whole support, which is x unless `in_doubt`
    residual: Tensor  # of the fit
    support: Tensor  # (batch, 1, K)
    basis: Tensor  # (batch, K, M): orthonormal rows that span the chosen columns
    recipe: Tensor  # (batch, K, K): each of those rows in terms of the chosen columns
    in_doubt: Tensor
    done: Tensor


class Omp(Layer):
    """Add the column that best matches the residual, and refit by one Gram-Schmidt step.

    A vector stops growing once its residual is down to the noise, if that is known. A nearly dependent column that
    matches no better than noise would blow x up, so x stays as it was before. The pursuit goes on all the same, since
    it may yet find the true support, and x takes the fit that then explains y with little error.
    """

    needs_noise_var = noise_only_stops = True
    max_iterations = 100_000

    def prepare(self, measurement: Measurement) -> Measurement:
        return measurement.normalised(each_column=True)

    def init(self, measurement: Measurement) -> OmpState:
        y, batch = measurement.y, measurement.y.shape[0]
        support = torch.zeros(batch, 1, 0, dtype=torch.long, device=y.device)
        empty = y.new_zeros(batch, 0, y.shape[-1]), y.new_zeros(batch, 0, 0)
        x, done = measurement.zeros(), self.explained(y, measurement)
        return OmpState(x, x, y, support, *empty, torch.zeros_like(done), done)

    def forward(self, state: OmpState, measurement: Measurement) -> OmpState:
        operator, (batch, snapshots, M) = measurement.operator, measurement.y.shape
        match = energy(operator.H(state.residual))
        best, index = match.max(-1, keepdim=True)
        column = operator.dense().mT.expand(batch, -1, -1).gather(1, index.expand(-1, -1, M))
        overlap = column @ state.basis.mH
        direction = column - overlap @ state.basis
        length2 = squared_norm(direction)
        stuck = state.done | (length2 < 100 * epsilon(best))
        inverse_length = ~stuck * length2.clamp_min(1e-30).rsqrt()
        direction = direction * inverse_length
        recipe = torch.cat([-overlap @ state.recipe, torch.ones_like(direction[..., :1])], -1) * inverse_length

        amount = state.residual @ direction.mH
        support, residual = torch.cat([state.support, index], -1), state.residual - amount * direction
        fit = state.fit.scatter_add(-1, support.expand(-1, snapshots, -1), amount * recipe)
        recipes = torch.cat([torch.nn.functional.pad(state.recipe, (0, 1)), recipe], 1)

        size, explained = support.shape[-1], self.explained(residual, measurement)
        noise_var = 0 * best if measurement.noise_var is None else measurement.known_noise_var()
        precise = noise_var * size * squared_norm(recipes) <= TRUSTED_ERROR * squared_norm(state.x)
        in_doubt = state.in_doubt | blows_up(
            best, noise_var, squared_norm(residual), max(M - size, 1), squared_norm(recipe)
        )
        in_doubt = in_doubt & ~(explained & precise & (size < M) & ~stuck)
        done = stuck | explained | (size >= min(M, operator.N))
        basis = torch.cat([state.basis, direction], 1)
        return OmpState(torch.where(in_doubt, state.x, fit), fit, residual, support, basis, recipes, in_doubt, done)

    def explained(self, residual: Tensor, measurement: Measurement) -> Tensor:
        A, noise_var = measurement.operator, 0 if measurement.noise_var is None else measurement.known_noise_var()
        return is_explained(squared_norm(residual), noise_var, A.M, A.N, epsilon(residual))

    def settled(self, before: OmpState, after: OmpState, measurement: Measurement) -> Tensor:
        return after.done

    def fused(self, layers: Sequence[Layer], A: Operator) -> Fused | None:
        if type(self) is not Omp or max(MOST_GRAM_ROWS, 2 * A.M) < A.N:
            return None
        from unfold.layers.fused.omp import fused_omp

        return fused_omp(A)

    def workspace(self, M: int, N: int) -> int:
        return super().workspace(M, N) + min(M, N) * M // 2

    def multiplications(self, M: int, N: int) -> int:
        return M * N
