"""Telling whether something derived from tensors or modules is out of date."""

from collections.abc import Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np
from torch import Tensor, nn

_TABLES = attrgetter("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")


class Stamp:
    """Holds until one of the sources, or any part of one, is replaced, moved, changed in place, frozen or thawed.

    Torch does not count writes through `.data` or a NumPy view. So on the CPU, a grid of each tensor's values is
    compared too. On a GPU, for which a stamp never waits, those writes are missed.
    """

    def __init__(self, sources: Sequence[Tensor | nn.Module]) -> None:
        modules = [part for source in sources if isinstance(source, nn.Module) for part in source.modules()]
        self.tables = [table.values() for module in modules for table in _TABLES(module)]
        self.parts = [*sources, *chain(*self.tables)]  # held, so that nothing else takes their addresses
        self.tensors = [part for part in self.parts if isinstance(part, Tensor)]
        self.storages = [tensor.detach() for tensor in self.tensors]  # likewise
        self.counted = [tensor for tensor in self.tensors if not tensor.is_inference()]
        self.grids = [_grid(tensor) for tensor in self.storages if tensor.is_cpu and tensor.element_size() > 2]
        self.marks = self._marks(sources)

    def holds(self, sources: Sequence[Tensor | nn.Module]) -> bool:
        return self._marks(sources) == self.marks

    def _marks(self, sources: Sequence[Tensor | nn.Module]) -> tuple[list, ...]:
        return (
            [*map(id, chain(sources, *self.tables))],
            [*map(Tensor.data_ptr, self.tensors)],
            [*map(attrgetter("_version", "requires_grad"), self.counted)],
            [*map(np.ndarray.tobytes, self.grids)],
        )


def _grid(tensor: Tensor) -> np.ndarray:
    """A view of a few dozen values."""
    values = (tensor.conj() if tensor.is_conj() else tensor).numpy()
    steps: Any = [slice(None, None, 1 + side // (32 if values.ndim == 1 else 4)) for side in values.shape]
    return values[(*steps, ...)]
