"""A Gibbs sampler over supports, with the amplitudes and the noise variance integrated out.

Amplitudes are N(0, noise_var / ridge), the activity is Beta(1, 1 + zeros), and the noise variance is inverse gamma.
For a support S of k among N columns, and with h half the real numbers per coordinate,

    log p(S | y) = h (k log ridge - log det H - rows log(residual + floor)) + log k! (N + zeros - k)!

`Support` has H and the residual. The prior of the noise adds to `rows` and makes the `floor`.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from unfold.kernels.floats import abs2
from unfold.kernels.floats import single_exp as exp
from unfold.kernels.floats import single_log as log
from unfold.kernels.support import EMPTY, Support, add, fill, inlined, inner, rebuild, remove

f32, i32 = np.float32, np.int32
HOPELESS = 22.0  # nats


class Chain(NamedTuple):
    support: Support
    h: float  # this and the next three as in the equation above
    rows: float
    floor: float
    zeros: float
    budget: float  # multiplications
    energies: np.ndarray  # (W,), scratch
    weights: np.ndarray  # (W,), scratch in single precision
    held: np.ndarray  # the slots to return to if a round fails
    random: np.ndarray  # (1,): the generator's state


class Moments(NamedTuple):
    """Sums over recorded scans."""

    x: np.ndarray  # (L, N)
    rest: np.ndarray  # (3, N): the probability of a non-zero, |x|^2 over all snapshots, and the noise variance


@inner
def scan(chain: Chain, heat: float, bonus: float, room: int) -> None:
    """One Gibbs step for each slot: it may keep its column, take any free one, or be empty."""
    support, totals = chain.support, chain.support.totals
    priced, columns, empty = False, 0.0, 0.0  # all empty slots have the same prices
    for slot, i in enumerate(support.slots):
        if totals.work > chain.budget or (i == EMPTY and totals.size >= room):
            continue
        if i != EMPTY or not priced:
            columns, empty = _price(chain, slot, heat, bonus)
        j = _pick(chain.weights, i, uniform(chain.random) * (columns + empty) - empty)
        priced = i == j == EMPTY
        if i != j and i != EMPTY:
            remove(support, slot)
        if i != j and j != EMPTY:
            add(support, slot, j)


@inlined
def _price(chain: Chain, slot: int, heat: float, bonus: float) -> tuple[float, float]:
    """Set `weights` to the odds of each column in this slot. Returns their sum, and the odds of leaving it empty."""
    support, energies, weights = chain.support, chain.energies, chain.weights
    i, diagonal, ridge, (L, W) = support.slots[slot], support.diagonal, support.totals.ridge, support.correlations.shape
    row, inverse = (support.table[0], 0.0) if i == EMPTY else (support.table[support.places[i]], 1 / diagonal[i])

    # What a pivot that empties the slot would leave, without making it.
    now = without = residual_of(chain) + heat
    fill(energies, 0)
    for snapshot in range(L):
        correlation = support.table[snapshot]
        factor = correlation[i] * inverse
        without -= abs2(correlation[i]) * inverse
        for n in range(W):
            energies[n] += abs2(correlation[n] - factor * row[n])

    others = support.totals.size - (i != EMPTY)
    h, rows, share, least = f32(chain.h), f32(chain.rows), 1 / now, 0.5 * chain.floor
    stay = f32(0) if i == EMPTY else h * log(-ridge * diagonal[i])
    empty = math.log((len(support.slots) - others) * (support.N - others + chain.zeros) / (others + 1)) - bonus
    empty -= chain.h * chain.rows * math.log(without * share)
    support.totals.work += (L + 4) * support.N
    if i != EMPTY and empty < stay - HOPELESS:  # most columns have no rival, which takes no logarithm to see
        enough, rivals = without - now * math.exp(min((HOPELESS - stay) / (chain.h * chain.rows), 50.0)), 0
        for n in range(W):
            rivals += (diagonal[n] > 0) & (energies[n] > enough * (diagonal[n] - abs2(row[n]) * inverse))
        if not rivals:
            weights[i] = 1
            return 1.0, 0.0

    for n in range(W):
        variance = 1 / max(diagonal[n] - abs2(row[n]) * inverse, ridge)
        left = max(without - energies[n] * variance, least)
        nats = h * (log(ridge * variance) - rows * log(left * share))
        weights[n] = nats if diagonal[n] > 0 else f32(-1e30)
    if i != EMPTY:
        weights[i] = stay
    support.totals.work += 12 * support.N
    return _exponentiate(weights, f32(empty))


@inner
def _exponentiate(nats: np.ndarray, empty: Any) -> tuple[float, float]:
    """Turn nats into odds, of which the largest is 1."""
    top = _ordered(f32(empty).view(i32))
    for n in range(len(nats)):
        top = max(top, _ordered(f32(nats[n]).view(i32)))
    largest, total = i32(_ordered(top)).view(f32), f32(0)
    for n in range(len(nats)):
        nats[n] = exp(max(nats[n] - largest, f32(-60)))
        total += nats[n]
    return float(total), math.exp(empty - largest)


@inner
def _ordered(bits: Any) -> Any:
    """Integers that sort as the floats with these bits do, and back. Numba vectorises no maximum of floats."""
    return i32(bits ^ ((i32(bits) >> 31) & 0x7FFFFFFF))


@inner
def _pick(weights: np.ndarray, i: int, draw: float) -> int:
    """The column in whose share of the weights `draw` falls. The present one comes first, as it mostly stays."""
    if draw <= 0:
        return EMPTY
    if i != EMPTY:
        draw, weights[i] = draw - weights[i], 0
    for n in range(len(weights) if draw > 0 else 0):
        draw -= weights[n]
        if draw < 0:
            return n
    return i


@inner
def retune(chain: Chain) -> None:
    """MacKay's rule for the ridge. One more non-zero, as strong as y suggests, keeps it sane on a small support."""
    support, ridge, size = chain.support, chain.support.totals.ridge, chain.support.totals.size
    determined, energy = 0.0, 0.0
    for i in support.columns[:size]:
        determined += 1 + ridge * support.diagonal[i]
        for snapshot in range(len(support.correlations)):
            energy += abs2(support.table[snapshot, i])
    noise = max(residual_of(chain) - ridge * energy, chain.floor) / max(chain.rows - determined, 1.0)
    slab = (energy + len(support.correlations) * support.N / max(size, 1)) / (max(determined, 0.0) + 1)
    wanted = max(noise / slab, ridge / 100, 1e-13)
    if chain.h * (size + 1) * math.log(wanted / ridge) ** 2 > 1:  # a smaller change is within its own uncertainty
        rebuild(support, support.slots, 2.0 ** (round(8 * math.log2(wanted)) / 8))


@inner
def record(chain: Chain, sums: Moments) -> float:
    """Add each entry's moments, given the others. Returns log p(S | y) less the log probabilities of their states."""
    support, energies, diagonal = chain.support, chain.energies, chain.support.diagonal
    ridge, size, L, N = support.totals.ridge, support.totals.size, len(support.correlations), support.N
    residual, h, rows = residual_of(chain), f32(chain.h), f32(chain.rows)
    noise = residual / chain.rows
    to_add = log((size + 1) / (N - size + chain.zeros)) if size < len(support.slots) else f32(-1e30)
    to_keep = log(max(size, 1) / (N - size + 1 + chain.zeros))

    fill(energies, 0)
    for snapshot in range(L):
        for n in range(N):
            energies[n] += abs2(support.table[snapshot, n])
    around = f32(0)
    for n in range(N):
        free = diagonal[n] > 0
        variance = 1 / max(diagonal[n], ridge) if free else -diagonal[n]
        fit = abs(log(max(1 - energies[n] / (diagonal[n] * residual), 1e-14)))
        nats = h * (log(ridge * variance) + rows * fit) + (to_add if free else to_keep)
        chance = 1 / (1 + np.float64(exp(min(max(-nats, f32(-60)), f32(60)))))
        around += max(nats if free else -nats, f32(0)) - log(max(chance, 1 - chance))
        gain = variance if free else 1.0
        sums.rest[0, n] += chance
        sums.rest[1, n] += chance * (energies[n] * gain**2 + noise * variance)
        energies[n] = chance * gain
    sums.rest[2, 0] += noise / L
    for snapshot in range(L):
        for n in range(N):
            sums.x[snapshot, n] += energies[n] * np.conj(support.table[snapshot, n])
    evidence = chain.h * (size * math.log(ridge) - support.totals.log_det - chain.rows * math.log(residual))
    return evidence + math.lgamma(size + 1) + math.lgamma(N - size + 1 + chain.zeros) + around


@inlined
def residual_of(chain: Chain) -> float:
    return max(chain.support.totals.residual, 0.0) + chain.floor


@inner
def uniform(state: np.ndarray) -> float:
    """Knuth's 64-bit linear congruential generator. Each vector has its own, and all start alike."""
    state[0] = state[0] * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
    return ((state[0] >> np.uint64(12)) + 0.5) * 2.0**-52
