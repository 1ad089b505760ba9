"""Proximal gradient descent on the Lasso: ISTA, FISTA, and the unfolded LISTA and ALISTA."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from unfold.algebra import energy, or_one, squared_norm
from unfold.formulas import Scalar
from unfold.formulas.amp_sbl import PAPER_POWER
from unfold.layers.base import Layer
from unfold.layers.parts.threshold import soft_threshold
from unfold.layers.slots import Gains
from unfold.measurement import Measurement
from unfold.operators.base import Matrix, Operator, once

LEAST_PENALTY = 1e-4  # by default, in multiples of a typical non-zero: FISTA can still reach that minimum


class IstaState(NamedTuple):
    x: Tensor
    lookahead: Tensor  # where the next gradient is taken
    t: Tensor  # of Beck and Teboulle's momentum
    threshold: Tensor


class IstaGains(NamedTuple):
    step: Scalar = 1.0
    threshold: Scalar = 1.0


@once
def _descent(A: Operator) -> Operator:
    """B = A^H / ||A||_2^2, the longest step that is sure to descend."""
    return Matrix(A.H.dense() / A.largest_square())


class Ista(Layer):
    """x = soft(x + B (y - A x) + S x; threshold), with B = A^H / ||A||_2^2 and no S in the classical solvers.

    LISTA (Gregor and LeCun) learns B and its N x N matrix, here I - B A + S. ALISTA (Liu, Chen, Wang and Yin) fixes B
    and learns only the gains; its `trusted` share of the largest entries skips the shrinkage.
    """

    max_iterations = 10_000
    tolerance = 1e-11
    momentum = False

    def __init__(
        self,
        trusted: float = 0.0,
        B: nn.Module | None = None,
        B_start: nn.Module | None = None,
        S: nn.Module | None = None,
        gains: type[Gains] = Gains,
    ) -> None:
        super().__init__()
        self.trusted, self.B, self.B_start, self.S = trusted, B or nn.Identity(), B_start or _descent, S
        self.gains = gains(IstaGains())

    def prepare(self, measurement: Measurement) -> Measurement:
        return measurement.normalised(PAPER_POWER)

    def init(self, measurement: Measurement) -> IstaState:
        return IstaState(measurement.zeros(), measurement.zeros(), measurement.full(1.0), self.threshold(measurement))

    def threshold(self, measurement: Measurement) -> Tensor:
        """Before its gain: a tenth of a typical non-zero."""
        return measurement.full(0.1)

    def forward(self, state: IstaState, measurement: Measurement) -> IstaState:
        A, gains, z = measurement.operator, self.gains(), state.lookahead
        r = z + self.B(self.B_start(A))(gains.step * (measurement.y - A(z)))
        if self.S is not None:
            r = r + self.S(Matrix(z.new_zeros(1, 1, 1)))(z)
        x = soft_threshold(r, gains.threshold * state.threshold)
        if count := round(self.trusted * A.N):
            size = energy(r)
            x = torch.where((size >= size.topk(count).values[..., -1:]) & (x != 0), r, x)
        if not self.momentum:
            return IstaState(x, x, state.t, state.threshold)
        t = 0.5 + (0.25 + state.t**2).sqrt()
        return IstaState(x, torch.lerp(x, state.x, ((1 - state.t) / t).to(x.dtype)), t, state.threshold)

    def settled(self, before: IstaState, after: IstaState, measurement: Measurement) -> Tensor:
        """Once y is fitted, x moves by about the threshold in a step: however small that is, x is not yet sparse."""
        still = squared_norm(after.x - before.lookahead) <= 1e-3 * after.threshold**2
        return super().settled(before, after, measurement) & (still | (after.threshold == 0))

    def multiplications(self, M: int, N: int) -> int:
        return 2 * M * N + (0 if self.S is None else N * N)


class Lasso(Ista):
    """ISTA, or with `momentum` FISTA, at the threshold that minimises ||y - A x||^2 / 2 + penalty ||x||_1.

    The default penalty is 1.2 standard deviations of the noise in a_j^H y, but no less than `LEAST_PENALTY`: with
    none, the minimum would not be sparse.
    """

    def __init__(self, momentum: bool, penalty: float | None = None) -> None:
        super().__init__()
        self.momentum, self.penalty, self.needs_noise_var = momentum, penalty, penalty is None

    def threshold(self, measurement: Measurement) -> Tensor:
        A = measurement.operator
        if self.penalty is None:
            return (1.2 * measurement.known_noise_var().sqrt()).clamp_min(LEAST_PENALTY) / A.largest_square()
        assert measurement.unit is not None and A.unit is not None
        return self.penalty / or_one(measurement.unit) / A.unit / A.largest_square()
