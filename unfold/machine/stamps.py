"""Telling whether something derived from a tensor is out of date."""

from collections.abc import Iterable

from torch import Tensor


class Stamp:
    """Equal to a later stamp of the same tensors unless one was replaced, moved or changed in place.

    It never waits for a GPU, and so misses what torch does not count: writes through `.data` or a NumPy view. A single
    number on the CPU is compared by its value too.
    """

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.tensors = [tensor.detach() for tensor in tensors]  # held, so that no other tensor takes their addresses
        self.marks = [_mark(tensor) for tensor in self.tensors]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stamp) and self.marks == other.marks


def _mark(tensor: Tensor) -> tuple:
    value = tensor.tolist() if tensor.is_cpu and not tensor.dim() else None
    return tensor.data_ptr(), None if tensor.is_inference() else tensor._version, value
