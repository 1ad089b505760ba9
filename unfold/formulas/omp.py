"""When a step of orthogonal matching pursuit cannot be taken at face value."""

from torch import maximum

from unfold.formulas import Scalar

DEPENDENT = 5.0  # a column is nearly dependent on the others if its step multiplies the noise's power by more


def is_explained(residual_energy: Scalar, noise_var: Scalar, M: Scalar, N: Scalar, epsilon: Scalar) -> Scalar:
    """Whether no more than the noise and the rounding are left of a y whose energy is N."""
    return residual_energy <= noise_var * M + 100 * epsilon * epsilon * N


def blows_up(match: Scalar, noise_var: Scalar, residual_energy: Scalar, spare: Scalar, growth: Scalar) -> Scalar:
    """Whether a nearly dependent column matched no better than noise. Its step leaves `spare` measurements, or 1."""
    return (match < maximum(noise_var, residual_energy / spare)) & (growth > DEPENDENT)
