"""`PowerLaw`'s work on each coordinate in one pass, for single precision on the CPU. Torch takes a dozen passes.

The logarithm and the exponential are short series, accurate to rounding, because Numba vectorises no library calls.
"""

import math
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from unfold.fast.threads import share

f32, i32 = np.float32, np.int32
njit: Any = numba.njit(error_model="numpy", fastmath={"contract"}, nogil=True, cache=True)

LN2 = f32(math.log(2))
ROOT_HALF_BITS = f32(0.5**0.5).view(i32)


def shrink(r_energy: Tensor, *per_vector: Tensor) -> tuple[Tensor, Tensor]:
    """The gain and the slope. `per_vector` are the arguments of `_shrink`'s inner loop."""
    gain, slope = torch.empty(2, *r_energy.shape)
    values = torch.cat([value.expand(len(r_energy), 1, 1) for value in per_vector], -1).float()
    arrays = [array.detach()[:, 0].contiguous().numpy() for array in (r_energy, values, gain, slope)]
    share(lambda first, last: _shrink(*(array[first:last] for array in arrays)), len(r_energy), 8 * r_energy.shape[-1])
    return gain, slope


@njit
def _log(value: Any) -> Any:
    """value = 2^k m with m near 1, and log m = 2 atanh((m - 1) / (m + 1))."""
    bits = f32(value).view(i32)
    k = i32((bits - ROOT_HALF_BITS) >> 23)
    m = i32(bits - (k << 23)).view(f32)
    t = (m - f32(1)) / (m + f32(1))
    t2 = t * t
    return f32(k) * LN2 + t * (f32(2) + t2 * (f32(2 / 3) + t2 * (f32(2 / 5) + t2 * f32(2 / 7))))


@njit
def _exp(value: Any) -> Any:
    """value = k log 2 + t with t near 0."""
    k = np.floor(value * f32(1 / LN2) + f32(0.5))
    t = value - k * LN2
    series = f32(1 / 6) + t * (f32(1 / 24) + t * (f32(1 / 120) + t * f32(1 / 720)))
    return (f32(1) + t * (f32(1) + t * (f32(0.5) + t * series))) * i32((i32(k) + i32(127)) << 23).view(f32)


@njit
def _shrink(r_energy: np.ndarray, values: np.ndarray, gain: np.ndarray, slope: np.ndarray) -> None:
    for row in range(len(r_energy)):
        scale, log_odds, power, ceiling, steepness = values[row]
        for n in range(r_energy.shape[1]):
            own = r_energy[row, n] * scale
            base = own + f32(1)
            against = log_odds - power * _log(base)
            against = f32(30) if against > f32(30) else f32(-30) if against < f32(-30) else against
            active = f32(1) / (f32(1) + _exp(against))
            gain[row, n] = ceiling * active
            slope[row, n] = ceiling * active * (f32(1) + steepness * (f32(1) - active) * own / base)
