"""Writing without losing anything: atomic files, and folders that are never reused."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import BinaryIO

from unfold.errors import require


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Write beside `path` and rename, so that a kill or a full disk leaves the old file whole."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def require_unused(out: str | Path | None) -> None:
    if out is not None:
        path = Path(out).expanduser()
        free = not path.exists() or (path.is_dir() and not any(path.iterdir()))
        require(free, f"{path} already exists and is never overwritten: choose another out=")


def new_folder(out: str | Path | None, parent: str, name: str) -> Path:
    """Create `out`, which must be new or empty, or else a dated folder under `parent`."""
    require_unused(out)
    if out is None:
        Path(parent).mkdir(exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=f"{datetime.now():%Y%m%d-%H%M%S}-{name}-", dir=parent))
        folder.chmod(Path(parent).stat().st_mode)
        return Path(parent, folder.name)
    folder = Path(out).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    return folder
