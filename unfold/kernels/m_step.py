"""`PowerLaw` on one vector, in two short loops, which a processor overlaps better than one long one."""

from typing import Any

import numpy as np

from unfold.formulas import power_law
from unfold.formulas.power_law import Law
from unfold.kernels.floats import ONE, ZERO, inline, on_floats

on_floats(power_law)


@inline
def shrink(law: Law, cut: Any, r_energy: Any, live: Any, gain: np.ndarray, slope: np.ndarray) -> tuple[Any, Any]:
    """Fill in `gain` and `slope`, and return their sums over the entries that are `live`. `cut` may be None."""
    gains = slopes = ZERO
    for n in range(len(r_energy)):
        gain[n] = power_law.evidence(law, r_energy[n] * law.scale, ONE)
    for n in range(len(r_energy)):
        on, rise = power_law.switch(law, gain[n], r_energy[n] * law.scale, ONE)
        if cut is not None:
            on, rise = power_law.thinned(on, rise, cut)
        own_gain, own_slope = power_law.shrinkage(law, on, rise)
        gain[n], slope[n] = own_gain, own_slope
        gains, slopes = gains + live[n] * own_gain, slopes + live[n] * own_slope
    return gains, slopes
