"""Telling, within microseconds, whether something derived from tensors or modules is out of date."""

from collections.abc import Sequence
from itertools import chain
from operator import attrgetter, is_

from torch import Tensor, nn

SAMPLE = 256  # values
_TABLES = attrgetter("_parameters", "_modules", "_forward_hooks", "_forward_pre_hooks")
_VERSION, _REQUIRES_GRAD = attrgetter("_version"), attrgetter("requires_grad")


class Stamp:
    """Holds until one of the sources, or any part of one, is replaced, moved, changed in place, frozen or thawed.

    Torch does not count writes through `.data` or a NumPy view. So on the CPU, each tensor's first values are compared
    too. On a GPU, for which a stamp never waits, those writes are missed.
    """

    def __init__(self, sources: Sequence[Tensor | nn.Module]) -> None:
        modules = {part for source in sources if isinstance(source, nn.Module) for part in source.modules()}
        tables = [table for module in modules for table in _TABLES(module)]
        self.empty, self.tables = (
            [table for table in tables if not table],
            [table.values() for table in tables if table],
        )
        self.parts = [*sources, *chain(*self.tables), None]
        self.tensors = [part for part in self.parts if isinstance(part, Tensor)]
        self.held = [tensor.detach() for tensor in self.tensors]  # so that no other tensor takes their addresses
        readable = [tensor.is_cpu and tensor.element_size() > 2 and not tensor.is_conj() for tensor in self.held]
        self.samples: list = [tensor.numpy().ravel("K")[:SAMPLE] for tensor, read in zip(self.held, readable) if read]
        unread = [tensor for tensor, read in zip(self.tensors, readable) if not read or tensor.numel() > SAMPLE]
        self.counted = [tensor for tensor in unread if not tensor.is_inference()]
        self.marks = self._marks()

    def holds(self, sources: Sequence[Tensor | nn.Module]) -> bool:
        same_parts = not any(self.empty) and all(map(is_, chain(sources, *self.tables, [None]), self.parts))
        return same_parts and self._marks() == self.marks

    def _marks(self) -> list:
        addresses, thawed = map(Tensor.data_ptr, self.tensors), map(_REQUIRES_GRAD, self.tensors)
        return [*addresses, *thawed, *map(_VERSION, self.counted), b"".join(self.samples)]
