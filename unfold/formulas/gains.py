"""How a learned scalar follows from its weight."""

from torch import clamp, exp, sigmoid, where

from unfold.formulas import Scalar


def gain_from(start: Scalar, theta: Scalar) -> Scalar:
    """One that starts at 0 may take any sign. The others are learned on a log scale."""
    return where(start == 0, theta, start * exp(theta))


def controlled(theta: Scalar, offset: Scalar) -> Scalar:
    return clamp(theta + offset, -12, 12)


def squashed(value: Scalar) -> Scalar:
    """tanh, for a controller's hidden units."""
    return 2 * sigmoid(2 * value) - 1
