"""Dictionaries: the signal is D x for sparse coefficients x. A 2-D one is a `Kronecker` product of these."""

import math

import torch
from torch import Tensor

from unfold.operators.structured import Kronecker


def same_dictionary(one: Kronecker | None, other: Kronecker | None) -> bool:
    """Whether two dictionaries agree, up to the rounding of another machine."""
    if one is None or other is None or (one.shape, one.grid) != (other.shape, other.grid):
        return one is other
    return all((a - b).norm() <= 1e-5 * a.norm() for a, b in zip(one.factors, other.factors))


def dft(length: int, atoms: int) -> Tensor:
    turns = torch.outer(torch.arange(length), torch.arange(atoms)).double() / atoms
    return torch.exp(2j * math.pi * turns) / math.sqrt(length)


def dct(length: int, atoms: int) -> Tensor:
    places, frequencies = torch.arange(length).double() + 0.5, torch.arange(atoms).double()
    cosines = torch.cos(math.pi * torch.outer(places, frequencies) / atoms)
    return cosines / cosines.norm(dim=0)


def grid_angles(atoms: int) -> Tensor:
    """The directions of `steering`'s columns, in degrees from broadside."""
    return torch.arange(atoms).double() * 180 / atoms - 90


def steering(length: int, atoms: int) -> Tensor:
    """Responses of a uniform linear array at half-wavelength spacing, on a grid uniform in angle."""
    phases = torch.outer(torch.arange(length).double(), grid_angles(atoms).deg2rad().sin())
    return torch.exp(1j * math.pi * phases) / math.sqrt(length)


DICTIONARIES = {"dft": dft, "dct": dct, "steering": steering}
