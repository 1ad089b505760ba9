"""CUDA graphs: a whole step or network as one launch."""

from collections.abc import Callable
from typing import TypeVar

import torch

Output = TypeVar("Output")


def capture(function: Callable[[], Output], generator: torch.Generator | None = None) -> Callable[[], Output]:
    """Record `function`, which runs twice first to warm up. Each replay writes into the same output tensors."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
        function()
    torch.cuda.current_stream().wait_stream(stream)

    graph = torch.cuda.CUDAGraph()
    if generator is not None:
        graph.register_generator_state(generator)
    with torch.cuda.graph(graph, stream=stream):
        output = function()

    def replay() -> Output:
        graph.replay()
        return output

    return replay
