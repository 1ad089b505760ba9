"""What a learned `AmpSbl` layer adds to the paper's (11), (13) and (15)."""

from unfold.formulas import Scalar

PAPER_POWER = 0.1  # E|x_n|^2 on the problem for which alpha = gamma = 1 is the published start


def measured_var(gain: Scalar, correction_energy: Scalar, N: Scalar) -> Scalar:
    """The variance of r, from the size of the correction B v."""
    return gain * correction_energy / N + 1e-14
