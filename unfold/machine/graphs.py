"""CUDA graphs: a whole training step as one launch."""

import warnings
from collections.abc import Callable
from typing import TypeVar

import torch

Output = TypeVar("Output")


def capture(function: Callable[[], Output], generator: torch.Generator) -> Callable[[], Output]:
    """Record `function`, which runs twice first to warm up. Each replay writes into the same output tensors."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*capturable=True")  # an optimiser that is about to be captured
        function()
        function()
    torch.cuda.current_stream().wait_stream(stream)

    graph = torch.cuda.CUDAGraph()
    if torch.__version__ < "2.14":  # later ones find it by themselves
        graph.register_generator_state(generator)
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):  # other threads may use the GPU
        output = function()

    def replay() -> Output:
        graph.replay()
        return output

    return replay
