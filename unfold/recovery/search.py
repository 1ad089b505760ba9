"""The support search on a whitened measurement. It runs on the CPU, in double precision, whatever the device."""

import numpy as np
import torch
from torch import Tensor

from unfold.algebra import energy, in_double, reals_per_entry, total
from unfold.kernels.threads import share
from unfold.measurement import Measurement
from unfold.operators.base import Operator, once
from unfold.solving.solution import Solution, Status

PATIENCE, MOST_ROUNDS = 8, 64  # rounds without a clear gain, and in all
BUDGET = 2.0**36  # multiplications for one vector: some six seconds
NOISE_SAMPLES = 2000  # a given noise variance counts as if it had been measured on so many samples
ROWS_PER_NONZERO = 6  # what the prior of the activity expects, roughly
FIRST_RIDGE = 2.0**-7
WHOLE = 32  # entries that the kernel's loops take in one step, and to which rows are padded


def search(measurement: Measurement, iterations: int | None = None, start: Solution | None = None) -> Solution:
    """Posterior means from so many rounds, or else until they bring no more, from `start`'s support or from none."""
    from unfold.kernels import search as kernel  # only those who need it wait for Numba
    from unfold.kernels.support import TOTALS

    Phi, given, y = measurement.operator, measurement.noise_var, in_double(measurement.y).cpu()
    (dense, gram), (batch, L, _), N, h = _on_cpu(Phi), y.shape, Phi.N, reals_per_entry(y) / 2
    M = Phi.measurements().cpu().double().flatten().expand(batch)
    y_energy = L * total(Phi.row_weight().cpu() * energy(y)).flatten()

    rows, floor = M, 1e-12 * y_energy + 1e-30  # what the pivots can resolve
    if given is not None:
        rows, floor = M + NOISE_SAMPLES, torch.maximum(floor, NOISE_SAMPLES * L * given.cpu().flatten())
    zeros = (ROWS_PER_NONZERO * N / M - 2).clamp_min(0)
    # A support near M would fit anything, and ruins the pivots. From nothing, a chain gets past M / 2 only by doing so.
    capacity = (M * (0.5 if start is None else 0.8) + 16).minimum((M - 1).where(M < N, N)).clamp_min(1).long()
    slots, ridge = _start(start, capacity)

    totals = np.zeros(batch, TOTALS)
    totals["energy"] = y_energy.numpy()
    x, moments = y.new_zeros(batch, L, N), y.real.new_zeros(batch, 3, N)
    rounds, mass = torch.zeros_like(capacity), torch.zeros_like(floor)
    arrays = _padded(y.conj() @ dense), rows, floor, zeros, capacity, slots, ridge, x, moments, rounds, mass
    vectors = kernel.Vectors(totals, *(array.contiguous().numpy() for array in arrays))
    limits, at_once = (iterations or PATIENCE, iterations or MOST_ROUNDS, BUDGET), 1 + 2**22 // (N * slots.shape[1])

    def work(first: int, last: int) -> None:
        kernel.search_each(dense.numpy(), gram.numpy(), vectors, kernel.new_scratch(vectors), first, last, h, *limits)

    share(work, batch, 2000 * N, at_once)  # Ctrl-C is noticed only between parts

    nats = h * rows * (1 - (L * rows).log()) + (N + 2 + zeros).lgamma() - zeros.log1p() - mass
    if given is not None:  # the samples that stand for it are no part of y
        nats -= h * NOISE_SAMPLES * (1 + (floor / (NOISE_SAMPLES * L)).log())
    cut_short = torch.from_numpy(totals["work"] > BUDGET) | ((rounds == MOST_ROUNDS) & (iterations is None))
    rounds, status, nats = (value.view(-1, 1, 1) for value in (rounds, cut_short * Status.UNSETTLED, nats))
    nonzero, second_moment, noise_var = moments.split(1, 1)
    x_var = (second_moment / L - energy(x)).clamp_min(0)
    noise_var = noise_var[..., :1] if given is None else in_double(given).expand(batch, 1, 1)
    found = Solution(x, x_var, noise_var, rounds, status, nonzero.clamp_max(1), nats)
    full = (nonzero.sum((1, 2)) > 0.97 * capacity) & (capacity < N)
    found = found.flagged(full.view(-1, 1, 1), Status.UNCERTAIN)
    return Solution.combine(lambda field: field.to(measurement.y.device), found)


@once
def _on_cpu(Phi: Operator) -> tuple[Tensor, Tensor]:
    """The columns and their Gram matrix. If that would dwarf them it has no rows, and each is computed when needed."""
    dense = in_double(Phi.dense()).cpu().resolve_conj().contiguous()
    stored = max(4 * Phi.M, 4096 if Phi.shared else 0) >= Phi.N
    return dense, _padded(dense[..., : Phi.N * stored].mH @ dense)


def _padded(rows: Tensor) -> Tensor:
    return torch.nn.functional.pad(rows, (0, -rows.shape[-1] % WHOLE)).contiguous()


def _start(start: Solution | None, capacity: Tensor) -> tuple[Tensor, Tensor]:
    """The slots, strongest first, and the ridge: a power of two, so that rounding in `start` rarely changes it."""
    empty = torch.full((len(capacity), int(capacity.max())), -1)
    if start is None:
        return empty, torch.full(capacity.shape, FIRST_RIDGE, dtype=torch.float64)
    assert start.nonzero is not None and start.noise_var is not None
    found = in_double(energy(start.x) * (start.nonzero > 0.8)).cpu()
    strongest = found[:, 0].topk(empty.shape[1])
    ridge = (start.noise_var.cpu() * total(found > 0) / (total(found) + 1e-30)).flatten()
    return strongest.indices.where(strongest.values > 0, empty), ridge.clamp(1e-6, 1).log2().round().exp2()
