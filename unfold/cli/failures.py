"""How a command ends when it cannot go on: one line, a non-zero status and no traceback."""

import re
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
        sys.exit(f"error: {' '.join(str(error).split()) or 'out of memory: ask for a smaller job'}")
    except RuntimeError as error:  # torch has no type of its own for a failed allocation on the CPU
        if not (match := re.search(r"DefaultCPUAllocator: .* allocate (\d+) bytes", str(error))):
            raise
        sys.exit(f"error: out of memory, with {int(match[1]) / 1e9:,.1f} GB more needed: ask for a smaller job")
    except KeyboardInterrupt:
        sys.exit(130)
