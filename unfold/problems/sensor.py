"""A problem's operator: the matrix that makes y, the one that solvers are given, and the dictionary before both."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from unfold.algebra import abs2, in_double
from unfold.errors import require, require_choice
from unfold.machine.memory import require_memory
from unfold.operators.base import Operator
from unfold.operators.dictionaries import DICTIONARIES, steering
from unfold.operators.structured import Kronecker, sensing
from unfold.priors import Prior
from unfold.problems import seeds
from unfold.problems.given import Own
from unfold.settings.config import ProblemConfig


class Sensor:
    """`true_A` and `A` differ under a mismatch, and are None if each vector has its own. `A` may be an earlier one."""

    true_A: Tensor | None
    A: Tensor | None

    def __init__(self, config: ProblemConfig, seed: int, own: Own, A: Tensor | None) -> None:
        self.config = config = replace(config, m=config.m if own.A is None else len(own.A), n=math.prod(own.shape))
        self.dtype = torch.complex64 if own.is_complex_under(config) else torch.float32
        self.dictionary = _dictionary(config, own, self.dtype)
        self.grid = self.dictionary.grid if self.dictionary else own.shape
        self.M, self.N = config.m, math.prod(self.grid)
        self.true_A, self.A = (None, None) if config.redraw else self._fixed_matrices(seed, own.A, A)
        self._on_device: dict[torch.device, tuple] = {}

    def _fixed_matrices(self, seed: int, true_A: Tensor | None, A: Tensor | None) -> tuple[Tensor, Tensor]:
        config, double = self.config, torch.promote_types(self.dtype, torch.float64)
        if true_A is None:
            true_A = _draw_matrices(config, 1, double, seeds.generator_of(seed, seeds.MATRIX))[0]
        true_A = true_A.to(self.dtype)
        if not config.mismatch or config.mismatch_redraw:
            return true_A, true_A
        if A is None:
            A = _with_error(true_A, config.mismatch, seeds.generator_of(seed, seeds.MISMATCH))
        return true_A, A.to(self.dtype)

    def on(self, device: torch.device) -> tuple[Tensor, Operator, Kronecker | None]:
        """The true matrix and the solvers' operator, as far as they are fixed, and the dictionary."""
        if device not in self._on_device:
            dictionary = self.dictionary and self.dictionary.to(device)
            true_A, A = (A if A is None else A.to(device)[None] for A in (self.true_A, self.A))
            self._on_device[device] = true_A, A if A is None else sensing(A, dictionary), dictionary
        return self._on_device[device]

    def draw(self, count: int, generator: torch.Generator) -> tuple[Tensor, Operator, Kronecker | None]:
        """The same for one batch, with whatever is drawn anew."""
        config, (true_A, operator, dictionary) = self.config, self.on(generator.device)
        if config.redraw:
            true_A = _draw_matrices(config, count, self.dtype, generator)
        if config.redraw or config.mismatch_redraw:
            A = _with_error(true_A, config.mismatch, generator) if config.mismatch else true_A
            operator = sensing(A, dictionary)
        return true_A, operator, dictionary

    def entry(self) -> float:
        """The RMS entry of the solvers' operator."""
        if self.A is None:
            return 1 / math.sqrt(self.M)
        return abs2(in_double(self.on(self.A.device)[1].dense())).mean().sqrt().item()

    def power(self, prior: Prior) -> float:
        """The mean of |A D x|^2 over the measurements, for x from the prior."""
        if self.true_A is None:
            return prior.activity * prior.active_power * self.N / self.M
        A = in_double(sensing(self.true_A[None], self.dictionary).dense()[0])
        return (prior.var * abs2(A).sum() + abs(prior.mean) ** 2 * abs2(A.sum(1)).sum()).item() / self.M


def _dictionary(config: ProblemConfig, own: Own, dtype: torch.dtype) -> Kronecker | None:
    """It sets the size of the problem, so the memory for all of that is checked here."""
    atoms = config.n * (config.oversampling ** len(own.shape) if config.dictionary else 1)
    factors = config.oversampling * sum(side**2 for side in own.shape) if config.dictionary else 0
    require_memory(10 * (config.m * atoms + factors) * dtype.itemsize, f"a {config.m}x{atoms} problem")
    if own.D is not None:
        return Kronecker((own.D.to(dtype),))
    if config.dictionary is None:
        require(config.oversampling == 1, "problem.oversampling needs a problem.dictionary")
        return None
    require_choice("problem.dictionary", config.dictionary, DICTIONARIES)
    build = DICTIONARIES[config.dictionary]
    return Kronecker(tuple(build(side, side * config.oversampling).to(dtype) for side in own.shape))


def with_condition_number(A: Tensor, kappa: float) -> Tensor:
    """A's singular vectors, with singular values log-spaced from 1 to 1 / kappa."""
    U, values, V_adjoint = torch.linalg.svd(A, full_matrices=False)
    return U * torch.logspace(0, -math.log10(kappa), values.shape[-1], dtype=values.dtype, device=A.device) @ V_adjoint


def _draw_matrices(config: ProblemConfig, count: int, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """(count, M, N), each with ||A||_F^2 = N."""
    require_choice("problem.matrix", config.matrix, ("gaussian", "qpsk", "steering"))
    M, N, device = config.m, config.n, generator.device
    A = seeds.gaussian((count, M, N), dtype, generator)
    if config.matrix == "qpsk":
        A = torch.complex(A.real.sign(), A.imag.sign())
    elif config.matrix == "steering":
        A = steering(M, N).to(device, dtype).expand(count, M, N)
    if config.kappa is not None:
        A = with_condition_number(A, config.kappa)
    if config.power_profile != 1:  # amplitudes that fall geometrically to this share, on the columns in random order
        places = torch.rand(count, 1, N, generator=generator, device=device).argsort(-1)
        A = A * config.power_profile ** (places / max(N - 1, 1))
    return A * (math.sqrt(N) / torch.linalg.vector_norm(A, dim=(1, 2), keepdim=True))


def _with_error(A: Tensor, mismatch: float, generator: torch.Generator) -> Tensor:
    """A plus a Gaussian error of relative RMS size `mismatch`."""
    entry = torch.linalg.vector_norm(A, dim=(-2, -1), keepdim=True) / math.sqrt(A.shape[-2] * A.shape[-1])
    return A + mismatch * entry * seeds.gaussian(A.shape, A.dtype, generator)
