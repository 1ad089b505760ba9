"""The search over supports. Gibbs scans are exact, but alone they stay with the first good support.

So the chain is shaken between short rounds, and the rounds are averaged by the probability around their supports. That
weighting is a heuristic.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from unfold.kernels import gibbs
from unfold.kernels import support as support_module
from unfold.kernels.floats import abs2
from unfold.kernels.gibbs import Chain, Moments, record, residual_of, retune, scan, uniform
from unfold.kernels.numba_tools import kernel
from unfold.kernels.support import Support, copy, inner, rebuild

# The three scans of each kind of shake. A positive number heats: so many times the residual are added to it.
# A negative one floods: each column gains so many nats.
SHAKES = ((30.0, 10.0, 3.0), (10.0, 5.0, 2.0), (-4.0, -3.0, -2.0), (100.0, 20.0, 4.0))
FIRST_DROPPED, DROPPED, RECORDED = 6, 2, 3  # scans in a round
PRECISE = 1e-5  # a ridge below which rounds are cheap, and one wrong support outweighs thousands of right ones
CLEAR_GAIN = 8.0  # nats
SOFTNESS = 2.0  # a round's weight is this root of its probability, which three scans only estimate


class Vectors(NamedTuple):
    """One row for each vector, mostly as in `Support` and `Chain`. The last four are filled in."""

    totals: np.ndarray  # with y's energy, and no work
    correlations: np.ndarray
    rows: np.ndarray
    floor: np.ndarray
    zeros: np.ndarray
    capacity: np.ndarray  # how many of the slots it has
    slots: np.ndarray  # the support to start from
    ridge: np.ndarray  # likewise
    x: np.ndarray
    rest: np.ndarray
    rounds: np.ndarray
    mass: np.ndarray  # the log probability around the best round's supports, up to a constant


def new_scratch(vectors: Vectors) -> tuple:
    """For one thread: the last fields of a `Support` and of a `Chain`, and `Moments`."""
    (_, L, N), K, W, dtype = vectors.x.shape, vectors.slots.shape[1], vectors.correlations.shape[2], vectors.x.dtype
    support = _zeros((L + K, W), dtype), _zeros(W, float), _zeros(K, np.int64), _zeros(N, np.int64), _zeros(W, dtype)
    chain = _zeros(W, float), _zeros(W, np.float32), _zeros(K, np.int64), _zeros(1, np.uint64)
    return support, chain, (_zeros((L, N), dtype), _zeros((3, N), float))


def _zeros(shape: Any, dtype: Any) -> np.ndarray:
    """Unlike NumPy's, torch's memory starts on a cache line."""
    return torch.from_numpy(np.zeros(shape, dtype)).clone().numpy()


@kernel(foreign=(gibbs, support_module))
def search_each(
    Phi: np.ndarray,
    gram: np.ndarray,
    vectors: Vectors,
    scratch: tuple,
    first: int,
    last: int,
    h: float,
    patience: int,
    most: int,
    budget: float,
) -> None:
    """`Phi` and `gram` hold one matrix, or one for each vector."""
    N, sums = vectors.x.shape[2], Moments(*scratch[2])
    for v in range(first, last):
        m, slots = min(v, len(Phi) - 1), vectors.slots[v, : vectors.capacity[v]]
        support = Support(N, Phi[m], gram[m], vectors.correlations[v], slots, vectors.totals[v], *scratch[0])
        chain = Chain(support, h, vectors.rows[v], vectors.floor[v], vectors.zeros[v], budget, *scratch[1])
        chain.random[0] = 1
        found = Moments(vectors.x[v], vectors.rest[v])
        vectors.rounds[v], vectors.mass[v] = _search(chain, vectors.ridge[v], patience, most, found, sums)


@inner
def _search(chain: Chain, ridge: float, patience: int, most: int, found: Moments, new: Moments) -> tuple[int, float]:
    """Fill `found` with posterior means, and count the rounds: until `patience` bring no clear gain, or `most`.

    A precise or an ambiguous vector gets more patience. Also returns the best round's log probability.
    """
    support = chain.support
    rebuild(support, support.slots, ridge)
    held_ridge, held_mass = ridge, -1e300
    best, weight, rounds, last_gain = -1e300, 0.0, 0, 0
    while rounds == 0 or (rounds < most and support.totals.work < chain.budget):
        if rounds > last_gain + patience * (4 if held_ridge < PRECISE else 2 if _ambiguous(found) else 1):
            break
        if rounds:
            _shake(chain, SHAKES[(rounds - 1) % len(SHAKES)])
        mass = _round(chain, DROPPED if rounds else FIRST_DROPPED, new)
        last_gain = rounds if mass > best + CLEAR_GAIN else last_gain
        old_share, new_share = _weight(best - mass), _weight(mass - best)
        total = old_share * weight + new_share
        _blend(found.x, new.x, new_share / total)
        _blend(found.rest, new.rest, new_share / total)
        best, weight, rounds = max(best, mass), total, rounds + 1
        if uniform(chain.random) < _weight(mass - held_mass):
            copy(chain.held[: len(support.slots)], support.slots)
            held_ridge, held_mass = support.totals.ridge, mass
        else:
            rebuild(support, chain.held, held_ridge)
    return rounds, best


@inner
def _ambiguous(found: Moments) -> bool:
    """Whether x's variance matters, and is far more than one support would leave: then more rounds pay."""
    size, second_moment, energy = 0.0, 0.0, 0.0
    for n in range(found.x.shape[1]):
        size, second_moment = size + found.rest[0, n], second_moment + found.rest[1, n]
        for value in found.x[:, n]:
            energy += abs2(value)
    return second_moment - energy > max(8 * size * len(found.x) * found.rest[2, 0], 1e-3 * energy)


@inner
def _weight(nats: float) -> float:
    return math.exp(max(min(nats, 0.0) / SOFTNESS, -200.0))


@inner
def _blend(mean: np.ndarray, sums: np.ndarray, share: float) -> None:
    for row in range(len(mean)):
        for n in range(mean.shape[1]):
            mean[row, n] = (1 - share) * mean[row, n] + share / RECORDED * sums[row, n]
            sums[row, n] = 0


@inner
def _shake(chain: Chain, strengths: tuple[float, ...]) -> None:
    residual, room = residual_of(chain), max(2 * chain.support.totals.size + 4, 24)
    for strength in strengths:
        scan(chain, max(strength, 0.0) * residual, max(-strength, 0.0), room)
        if strength < 0:
            retune(chain)


@inner
def _round(chain: Chain, dropped: int, sums: Moments) -> float:
    """Let the chain settle, then record it. Returns the log probability around its supports."""
    mass = 0.0
    for step in range(dropped + RECORDED):
        scan(chain, 0.0, 0.0, len(chain.support.slots))
        if step or dropped == FIRST_DROPPED:  # just after a shake, the residual says little about the noise
            retune(chain)
        if step >= dropped:
            mass += record(chain, sums) / RECORDED
    return mass
