"""Dictionaries: the signal is D x for sparse coefficients x. A 2-D dictionary is stored as one factor per axis."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Dictionary(NamedTuple):
    """D as a Kronecker product of `factors`, each (signal length, atoms). Arrays are flattened row by row."""

    factors: tuple[Tensor, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(factor.shape[0] for factor in self.factors)

    @property
    def grid(self) -> tuple[int, ...]:
        return tuple(factor.shape[1] for factor in self.factors)

    def to(self, device: torch.device) -> "Dictionary":
        return Dictionary(tuple(factor.to(device) for factor in self.factors))

    def synthesise(self, x: Tensor) -> Tensor:
        """D x along the last axis."""
        lead = x.dim() - 1
        x = x.unflatten(-1, self.grid)
        for factor in self.factors:  # each product moves the axis that it transforms to the end
            x = torch.tensordot(x, factor.to(x.dtype), ([lead], [1]))
        return x.flatten(lead)

    def analyse(self, signal: Tensor) -> Tensor:
        """D^H signal along the last axis."""
        return Dictionary(tuple(factor.mH for factor in self.factors)).synthesise(signal)

    def behind(self, A: Tensor) -> Tensor:
        """A D: the matrix that the solvers see."""
        return Dictionary(tuple(factor.mT for factor in self.factors)).synthesise(A)


def same_dictionary(one: Sequence[Tensor] | None, other: Sequence[Tensor] | None) -> bool:
    """Whether two lists of factors agree, up to the rounding of another machine."""
    one, other = one or (), other or ()
    same_shapes = [factor.shape for factor in one] == [factor.shape for factor in other]
    return same_shapes and all((a - b).norm() <= 1e-5 * a.norm() for a, b in zip(one, other))


def dft(length: int, oversampling: int) -> Tensor:
    atoms = length * oversampling
    turns = torch.outer(torch.arange(length), torch.arange(atoms)).double() / atoms
    return torch.exp(2j * math.pi * turns) / math.sqrt(length)


def dct(length: int, oversampling: int) -> Tensor:
    atoms = length * oversampling
    cosines = torch.cos(
        math.pi * torch.outer(torch.arange(length).double() + 0.5, torch.arange(atoms).double()) / atoms
    )
    return cosines / cosines.norm(dim=0)


def grid_angles(atoms: int) -> Tensor:
    """The directions of `steering`'s columns, in degrees from broadside."""
    return torch.arange(atoms).double() * 180 / atoms - 90


def steering(length: int, atoms: int) -> Tensor:
    """Responses of a uniform linear array at half-wavelength spacing, on a grid uniform in angle."""
    phases = torch.outer(torch.arange(length).double(), grid_angles(atoms).deg2rad().sin())
    return torch.exp(1j * math.pi * phases) / math.sqrt(length)


DICTIONARIES = {
    "dft": dft,
    "dct": dct,
    "steering": lambda length, oversampling: steering(length, length * oversampling),
}
