"""`PowerLaw`'s work on each coordinate in one pass, for single precision on the CPU. Torch takes a dozen passes."""

import numpy as np
import torch
from torch import Tensor

from unfold.kernels.numba_tools import exp, f32, kernel, log
from unfold.kernels.threads import share


def shrink(r_energy: Tensor, *per_vector: Tensor) -> tuple[Tensor, Tensor]:
    """The gain and the slope. `per_vector` are the arguments of `_shrink`'s inner loop."""
    gain, slope = r_energy.new_empty(2, *r_energy.shape)
    values = torch.cat([value.expand(len(r_energy), 1, 1) for value in per_vector], -1).float()
    arrays = [array.detach()[:, 0].contiguous().numpy() for array in (r_energy, values, gain, slope)]
    share(lambda first, last: _shrink(*(array[first:last] for array in arrays)), len(r_energy), 8 * r_energy.shape[-1])
    return gain, slope


@kernel
def _shrink(r_energy: np.ndarray, values: np.ndarray, gain: np.ndarray, slope: np.ndarray) -> None:
    for row in range(len(r_energy)):
        scale, log_odds, power, ceiling, steepness = values[row]
        for n in range(r_energy.shape[1]):
            own = r_energy[row, n] * scale
            base = own + f32(1)
            against = log_odds - power * log(base)
            against = f32(30) if against > f32(30) else f32(-30) if against < f32(-30) else against
            active = f32(1) / (f32(1) + exp(against))
            gain[row, n] = ceiling * active
            slope[row, n] = ceiling * active * (f32(1) + steepness * (f32(1) - active) * own / base)
