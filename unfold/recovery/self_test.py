"""Whether a matrix misleads the fast layers: they solve vectors whose truth is known, and must know their own error.

Coherence cannot tell: spikes and cosines do no harm at a cosine of 0.72, while a decimated filter ruins the answer at
0.66. It only spares most matrices the test.
"""

import math

import torch
from torch import Tensor

from unfold.algebra import abs2, squared_norm, total
from unfold.measurement import Measurement
from unfold.operators.base import Operator, once
from unfold.recovery.fast_layers import fast_layers
from unfold.solving.solution import Solution

HARMLESS_COSINE = 0.6
MOST_COMPARED = 4096  # columns that are compared with all others, so that the cost grows only in proportion to N
TRIALS = {20: 64, 50: 32}  # vectors at each SNR in dB


@once
def easy_count(Phi: Operator) -> Tensor:
    """A number of non-zeros that is well within reach of a rotated matrix, as (1 or batch, 1, 1).

    Only the strong directions count, measured against the second strongest: the first may be a mean.
    """
    squares = Phi.row_energy()
    second = squares.topk(min(2, Phi.M)).values[..., -1:]
    rank = total(squares > 1e-5 * second).clamp_min(1)
    return (rank / (2.6 * (8 * math.e * Phi.N / rank).log())).round().clamp_min(1)


@once
def overconfidence(A: Operator) -> Tensor:
    """How many times the true error exceeds the expected one, at the worse SNR, as (1 or batch,). 1 if not tested."""
    Phi = A.normalised(True).rotation(False).Phi
    cosines = _nearest_cosines(Phi)
    factors = cosines.new_ones(len(cosines))
    for suspect in (cosines.amax(-1) > HARMLESS_COSINE).nonzero().flatten().tolist():
        factors[suspect] = _tested(Phi.of_vectors(slice(suspect, suspect + 1)))
    return factors


@once
def _nearest_cosines(Phi: Operator) -> Tensor:
    """For each column, the largest |cosine| with another, as (1 or batch, N).

    The strongest direction is left out: a mean that all columns share makes them alike, but does no harm.
    """
    strongest = Phi.row_energy().argmax(-1, keepdim=True)
    A = Phi.dense() * (torch.arange(Phi.M, device=Phi.device).view(-1, 1) != strongest)
    A = A * (abs2(A).sum(1, keepdim=True) + 1e-12).rsqrt()
    largest = A.real.new_zeros(len(A), Phi.N)
    compared = torch.arange(0, Phi.N, math.ceil(Phi.N / MOST_COMPARED), device=A.device)
    for block in compared.split(256):
        squares = abs2(A[..., block].mH @ A)
        squares[:, torch.arange(len(block), device=A.device), block] = 0
        largest = torch.maximum(largest, squares.amax(1))
    return largest.sqrt()


def _tested(Phi: Operator) -> Tensor:
    x, found = trials(Phi, TRIALS, easy_count(Phi))
    assert found.x_var is not None
    counts, seen = list(TRIALS.values()), Phi.column_energy() > 0
    true, expected = ((errors * seen).split(counts) for errors in (abs2(found.x - x), found.x_var))
    return torch.stack([one.sum() / other.sum() for one, other in zip(true, expected)]).nan_to_num(math.inf).amax()


def trials(Phi: Operator, vectors: dict[int, int], count: Tensor) -> tuple[Tensor, Solution]:
    """Seeded x with `count` non-zeros, so many `vectors` at each SNR in dB, and what the fast layers make of them.

    Each has a non-zero on one of the columns that are most alike, however few those are.
    """
    generator, device = torch.Generator().manual_seed(0), Phi.device
    snr_db = torch.tensor(list(vectors)).repeat_interleave(torch.tensor(list(vectors.values()))).view(-1, 1, 1)
    order = torch.rand(len(snr_db), 1, Phi.N, generator=generator).argsort().to(device)
    for turn, column in enumerate(_nearest_cosines(Phi)[0].topk(min(4, Phi.N)).indices):
        order[turn::4, 0, column] = 0
    kind = torch.complex64 if Phi.dtype.is_complex else torch.float32
    draws = torch.randn(len(order), 1, Phi.N, generator=generator, dtype=kind).to(device, Phi.dtype)
    signs = torch.randn(len(order), 1, Phi.M, generator=generator, dtype=kind).to(device, Phi.dtype).sgn()
    x, snr = draws * (order < count), 10 ** (snr_db.to(device) / 10)
    noise = signs * (squared_norm(x) / Phi.measurements() / snr).sqrt()  # a row may stand for many

    measurement = Measurement(Phi(x) + noise, Phi).at_unit_power()
    assert measurement.unit is not None
    return x, fast_layers(measurement, incidental=True).scaled(measurement.unit)
