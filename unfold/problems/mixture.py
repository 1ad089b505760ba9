"""A mixture of matrices, sparsities and noise levels, for weights that must serve any problem."""

import math

import numpy as np
import torch
from torch import Tensor

from unfold.algebra import abs2, product
from unfold.errors import require, require_choice
from unfold.machine.arithmetic import plain_arithmetic
from unfold.measurement import Measurement
from unfold.models import Facts
from unfold.operators.base import Matrix
from unfold.operators.dictionaries import dct, dft, steering
from unfold.problems.seeds import TRAIN, gaussian
from unfold.problems.sensor import with_condition_number
from unfold.problems.source import Batch, Source
from unfold.settings.config import ProblemConfig, problem_config

Rng = np.random.Generator
GROUP = 8  # vectors that share a sparsity, an SNR and a kind of amplitude

# How often each family is drawn, for each value of problem.matrix.
MIXTURES = ("ordinary", "coherent")
FAMILIES = {
    "iid": (0.4, 0.2),
    "kappa": (0.33, 0.08),
    "correlated": (0.08, 0.1),
    "mean": (0.06, 0),
    "sparse": (0.04, 0.05),
    "blur": (0.03, 0.25),
    "frame": (0, 0.25),
    "tall": (0.06, 0.07),
}


class Mixture(Source):
    """Each batch has one matrix of at most m x n with unit columns, real or complex, with one or more snapshots.

    Unequal columns need no family: solvers normalise them, which leaves unequal amplitudes.
    """

    matrix_per_batch, largest_batch = True, 8 * GROUP

    def __init__(self, config: ProblemConfig, seed: int = 0) -> None:
        require_choice("problem.matrix of the mixture", config.matrix, MIXTURES)
        for key, usual in vars(problem_config("mixture")).items():
            drawn = key not in ("m", "n", "matrix", "metrics") and getattr(config, key) != usual
            require(not drawn, f"the mixture takes no problem.{key}: choose another problem= to set it")
        super().__init__(config, seed)
        self.facts = Facts.plain(config.m, config.n, fixed_matrix=False)

    @plain_arithmetic()
    def draw(self, count: int, generator: torch.Generator, stream: str = TRAIN) -> Batch:
        device = generator.device
        seed = int(torch.randint(2**62, (), generator=generator, device=device))
        rng, generator = np.random.default_rng(seed), torch.Generator().manual_seed(seed)
        shares = [share[MIXTURES.index(self.config.matrix)] for share in FAMILIES.values()]
        family = str(rng.choice(list(FAMILIES), p=shares))
        snapshots = 1 if rng.random() < 0.78 else round(_log_uniform(rng, 2, 16))
        is_complex = rng.random() < (0.7 if snapshots > 1 else 0.17)
        A = self._matrix(family, torch.complex128 if is_complex else torch.float64, snapshots, rng, generator)

        groups = count // GROUP if count % GROUP == 0 else 1
        x = torch.cat([_signals(A, family, (count // groups, snapshots), rng, generator) for _ in range(groups)])
        y = product(A[None], x)
        snr_db = np.where(rng.random(groups) < 0.05, rng.uniform(-15, 0, groups), rng.triangular(-6, 3, 60, groups))
        snr_db = np.where(rng.random(groups) < 0.12, rng.uniform(50, 100, groups), snr_db)
        noise_var = abs2(y).reshape(groups, -1).mean(1) * torch.from_numpy(10 ** (-snr_db / 10))
        noise_var = noise_var.repeat_interleave(count // groups).reshape(-1, 1, 1)
        y = y + noise_var.sqrt() * gaussian(y.shape, y.dtype, generator)

        # Coherent problems are solved in double precision.
        dtype = A.dtype if self.config.matrix == "coherent" else torch.complex64 if is_complex else torch.float32
        A, x, y, noise_var = A[None].to(device, dtype), x.to(device, dtype), y.to(device, dtype), noise_var.to(device)
        return Batch(Measurement(y, Matrix(A), noise_var if rng.random() < 0.15 else None), x, x, A, noise_var, groups)

    def _matrix(self, family: str, dtype: torch.dtype, snapshots: int, rng: Rng, generator: torch.Generator) -> Tensor:
        most_rows, most_columns = self.config.m, self.config.n // (2 if snapshots > 4 else 1)
        M = max(4, round(_log_uniform(rng, 10, most_rows) if rng.random() < 0.3 else most_rows * rng.uniform(0.4, 1)))
        ratio = _log_uniform(rng, 1, 20) if rng.random() < 0.35 else rng.uniform(1.3, 2.6)
        if family == "tall":
            ratio = rng.uniform(0.1, 1)
        elif family == "blur":
            ratio = max(1, rng.uniform(0.3, 2.5))
        elif family == "frame":
            ratio = int(rng.choice([2, 2, 3, 4, 8]))
        M = max(4, min(M, round(most_columns / ratio)))
        N = max(2, round(M * ratio))

        A = gaussian((M, N), dtype, generator)
        place = torch.arange(N).double()
        if family == "kappa":
            A = with_condition_number(A, 300 ** (rng.random() ** 0.7) if rng.random() < 0.85 else 1)
        elif family == "correlated":
            A = A @ torch.linalg.cholesky(rng.uniform(0.3, 0.95) ** (place[:, None] - place).abs()).mT.to(dtype)
        elif family == "mean":
            A = A + rng.uniform(0, 3)
        elif family == "sparse":
            A = torch.zeros(M, N).scatter_(0, A.real.topk(min(M // 2, int(rng.integers(3, 9))), 0).indices, 1.0)
        elif family == "blur":
            width = rng.uniform(0.5, 2.2) if self.config.matrix == "coherent" else rng.uniform(0.5, 0.9) * ratio
            A = torch.exp(-((torch.arange(M)[:, None] * N / M - place) ** 2) / (2 * width**2))
        elif family == "frame":
            A = dct(M, N) if not dtype.is_complex else dft(M, N) if rng.random() < 0.5 else steering(M, N)
        return (A / torch.linalg.vector_norm(A, dim=0)).to(dtype)


def _signals(A: Tensor, family: str, size: tuple[int, int], rng: Rng, generator: torch.Generator) -> Tensor:
    """Up to about as many non-zeros as can be recovered, a few beyond that, and some dense vectors."""
    (M, N), (count, snapshots) = A.shape, size
    recoverable = min(0.5 * N, 0.7 * M / (1 + 1.2 * math.log(max(N / M, 1)) / math.sqrt(snapshots)))
    share = {"blur": 0.35, "frame": 0.4, "kappa": 0.8, "correlated": 0.7}.get(family, 1.0)
    expected = max(1, recoverable * share * 1.1 * rng.random() ** 1.2)
    if family == "tall" and rng.random() < 0.5:
        expected = N * rng.uniform(0.5, 1.5)
    lots = torch.rand(count, 1, N, generator=generator)
    support = (lots < expected / N) | (lots == lots.amin(-1, keepdim=True))

    x = gaussian((count, snapshots, N), A.dtype, generator)
    kind = rng.random()
    if kind < 0.06:
        x = x.sgn()
    elif kind < 0.18:  # amplitudes spread over up to 60 dB
        decades = rng.uniform(1, 3) * torch.rand(lots.shape, generator=generator)
        x = (x.sgn() if snapshots == 1 else x) * 10**-decades
    elif kind < 0.22:  # only roughly sparse
        return x.sgn() * (1.0 + lots.argsort(-1)) ** -rng.uniform(1.2, 2)
    return x * support


def _log_uniform(rng: Rng, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(max(low, high))))
