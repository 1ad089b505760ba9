"""A network as a `torch.export` program, which runs without this package."""

import io
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from unfold.errors import require
from unfold.files.writing import atomic_write


class _Program(nn.Module):
    def __init__(self, weights: nn.Module, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.network, self.function = weights, function

    def forward(self, y: Tensor) -> Tensor:
        return self.function(y)


def write_program(weights: nn.Module, function: Callable[[Tensor], Tensor], example: Tensor, path: Path) -> None:
    """`function` of any number of vectors like the example's."""
    require(path.suffix.lower() != ".onnx", f"export writes torch's own format, not ONNX: name it {path.stem}.pt2")
    require(not path.exists(), f"{path} already exists and is never overwritten")
    require(path.parent.is_dir(), f"cannot write {path}: the folder {path.parent} does not exist")
    function(example)  # what derives from the matrix is computed now, and exported as constants
    any_batch, buffer = ({0: torch.export.Dim.DYNAMIC},), io.BytesIO()
    torch.export.save(torch.export.export(_Program(weights, function), (example,), dynamic_shapes=any_batch), buffer)
    with atomic_write(path) as file:
        file.write(buffer.getbuffer())
