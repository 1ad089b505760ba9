"""Telling, within microseconds, whether something derived from tensors or modules is out of date."""

from collections.abc import Sequence
from itertools import chain
from operator import attrgetter, call, is_
from weakref import ref

from torch import Tensor, nn

ENDS = 128  # values at each end of a tensor
_TABLES = attrgetter("_parameters", "_modules", "_forward_hooks", "_forward_pre_hooks")
_VERSION, _REQUIRES_GRAD = attrgetter("_version"), attrgetter("requires_grad")


class Stamp:
    """Holds until one of the sources, or any part of one, is replaced, moved, changed in place, frozen or thawed.

    Torch does not count writes through `.data` or a NumPy view. So on the CPU, the values at both ends of each tensor
    are compared too. On a GPU, for which a stamp never waits, those writes are missed.
    """

    def __init__(self, sources: Sequence[Tensor | nn.Module]) -> None:
        modules = {part for source in sources if isinstance(source, nn.Module) for part in source.modules()}
        tables = [table for module in modules for table in _TABLES(module)]
        self.empty = [table for table in tables if not table]
        self.tables = [table.values() for table in tables if table]
        self.sources, self.parts = [*map(ref, sources)], [*chain(*self.tables), None]
        self.tensors = [part for part in (*sources, *self.parts) if isinstance(part, Tensor)]
        self.held = [tensor.detach() for tensor in self.tensors]  # so that no other tensor takes their addresses
        flat = [tensor.numpy().ravel("K") for tensor in self.held if _is_readable(tensor)]
        self.ends = [end.data for each in flat for end in ([each[:ENDS], each[-ENDS:]] if len(each) > ENDS else [each])]
        unread = [tensor for tensor in self.tensors if not _is_readable(tensor) or tensor.numel() > ENDS]
        self.counted = [tensor for tensor in unread if not tensor.is_inference()]
        self.marks, self.values = self._marks(), b"".join(self.ends)

    def holds(self, sources: Sequence[Tensor | nn.Module]) -> bool:
        """The values are read last, as a tensor that has moved may have freed them."""
        if len(sources) != len(self.sources) or not all(map(is_, sources, map(call, self.sources))):
            return False
        same_parts = not any(self.empty) and all(map(is_, chain(*self.tables, [None]), self.parts))
        return same_parts and self._marks() == self.marks and b"".join(self.ends) == self.values

    def is_orphan(self) -> bool:
        return any(source() is None for source in self.sources)

    def _marks(self) -> list:
        addresses, thawed = map(Tensor.data_ptr, self.tensors), map(_REQUIRES_GRAD, self.tensors)
        return [*addresses, *thawed, *map(_VERSION, self.counted)]


def _is_readable(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.element_size() > 2 and not tensor.is_conj()
