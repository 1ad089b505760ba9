"""How a command ends when it cannot go on: one line, a non-zero status and no traceback."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from unfold.errors import InputError


@contextmanager
def one_line_errors() -> Iterator[None]:
    try:
        yield
    except (InputError, OSError, MemoryError, torch.OutOfMemoryError) as error:
        sys.exit(f"error: {' '.join(str(error).split()) or type(error).__name__}")
    except KeyboardInterrupt:
        sys.exit(130)
