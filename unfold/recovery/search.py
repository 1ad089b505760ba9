"""The support search on a whitened measurement. It runs on the CPU, in double precision, whatever the device."""

import numpy as np
import torch
from torch import Tensor

from unfold.algebra import degrees, energy, total, wide
from unfold.fast.threads import share
from unfold.matrix import Matrix, once
from unfold.measurement import Measurement
from unfold.solution import Solution, Status

PATIENCE, MOST_ROUNDS = 8, 64  # rounds without a clear gain, and in all
BUDGET = 2.0**36  # multiplications for one vector: some ten seconds
LARGEST_GRAM = 2**24  # entries; of a larger Gram matrix, each row is computed when it is needed
NOISE_SAMPLES = 2000  # a given noise variance counts as if it had been measured on so many samples
ROWS_PER_NONZERO = 6  # what the prior of the activity expects, roughly
FIRST_RIDGE = 2.0**-7


def search(measurement: Measurement, iterations: int | None = None, start: Solution | None = None) -> Solution:
    """Posterior means from so many rounds, or else until they bring no more, and about -log p(y).

    The chain begins with `start`'s support, or with none.
    """
    from unfold.fast import search as kernel  # only those who need it wait for Numba
    from unfold.fast.swept import TOTALS

    given, matrix = measurement.noise_var, measurement.matrix
    Phi, gram = _on_cpu(matrix)
    y, (batch, L, _), N = wide(measurement.y).cpu(), measurement.y.shape, matrix.N
    rows, y_energy = matrix.measurements().cpu().double(), L * total(matrix.row_weight.cpu() * energy(y))
    slots, ridge = _start(start, batch, N, rows)
    zeros = (ROWS_PER_NONZERO * N / rows - 2).clamp_min(0)
    floor = 1e-12 * y_energy + 1e-30  # what the pivots can resolve
    if given is not None:
        rows, floor = rows + NOISE_SAMPLES, torch.maximum(floor, NOISE_SAMPLES * L * given.cpu())

    totals = np.zeros(batch, TOTALS)
    totals["energy"] = y_energy.flatten().numpy()
    x, moments = y.new_zeros(batch, L, N), y.real.new_zeros(batch, 3, N)
    rounds, mass = torch.zeros(batch, dtype=torch.long), y.real.new_zeros(batch)
    rows, floor, zeros, ridge = (
        value.expand(batch, 1, 1).flatten().contiguous() for value in (rows, floor, zeros, ridge)
    )
    arrays = (y.conj() @ Phi, rows, floor, zeros, slots, ridge, x, moments, rounds, mass)
    matrices = kernel.Matrices(Phi.numpy(), gram.numpy())
    vectors = kernel.Vectors(totals, *(array.contiguous().numpy() for array in arrays))
    limits = iterations or PATIENCE, iterations or MOST_ROUNDS, BUDGET
    share(lambda *part: kernel.search_each(matrices, vectors, *part, degrees(y) / 2, *limits), batch, 2000 * N)

    nonzero, second_moment, noise_var = moments.split(1, 1)
    x_var = (second_moment / L - energy(x)).clamp_min(0)
    cut_short = torch.from_numpy(totals["work"] > BUDGET) | ((rounds == MOST_ROUNDS) & (iterations is None))
    status = cut_short.view(-1, 1, 1) * Status.UNSETTLED
    noise_var = noise_var[..., :1] if given is None else given.expand(batch, 1, 1)
    found = Solution(x, x_var, noise_var, rounds.view(-1, 1, 1), status, nonzero.clamp_max(1))

    constant = rows * (1 - (L * rows).log())
    if given is not None:  # the samples that stand for the given noise are no part of y
        constant = constant - NOISE_SAMPLES * (1 + (floor / (NOISE_SAMPLES * L)).log())
    nats, device = degrees(y) / 2 * constant + (N + 2 + zeros).lgamma() - (1 + zeros).log() - mass, measurement.y.device
    return Solution.combine(lambda field: field.to(device), found._replace(nats=nats.view(-1, 1, 1)))


@once
def _on_cpu(matrix: Matrix) -> tuple[Tensor, Tensor]:
    """The columns, and their Gram matrix unless it is too large."""
    Phi = wide(matrix.A).cpu().resolve_conj().contiguous()
    small = min(LARGEST_GRAM, 8 * matrix.M * matrix.N if not matrix.shared else LARGEST_GRAM) >= matrix.N**2
    gram = Phi.mH @ Phi if small else Phi.new_empty(len(Phi), 0, matrix.N)
    return Phi, gram.contiguous()


def _start(start: Solution | None, batch: int, N: int, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The slots and the ridge. Beyond about half as many slots as rows, a support would fit anything."""
    M = int(rows.max())
    slots = torch.full((batch, max(1, min(N if N <= M else M - 1, M // 2 + 16))), -1)
    if start is None:
        return slots, torch.full((1, 1, 1), FIRST_RIDGE, dtype=torch.float64)
    assert start.nonzero is not None and start.noise_var is not None
    found = wide(energy(start.x) * (start.nonzero > 0.8)).cpu()
    strongest = found[:, 0].topk(slots.shape[1])
    ridge = start.noise_var.cpu() * total(found > 0) / (total(found) + 1e-30)
    return strongest.indices.where(strongest.values > 0, slots), ridge.clamp(1e-6, 1).log2().round().exp2()
