"""The user's files of a run. Checkpoints get passed on, so they hold only the names; the run's folder knows the way."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from unfold.errors import require
from unfold.files.reading import moved, split_spec
from unfold.files.writing import atomic_write
from unfold.settings.config import FILE_KEYS, ProblemConfig

LOCATIONS_FILE = "files.yaml"


def without_folders(config: dict[str, Any]) -> dict[str, Any]:
    """A run's settings with the bare name of each file."""
    return _with_files(config, lambda _, spec: moved(spec, lambda path: path.name))


def remember(config: dict[str, Any], folder: Path) -> None:
    """Write down the way from a run's folder to its files, which holds when they are moved together."""

    def relative(path: Path) -> str | Path:
        with suppress(ValueError):  # no way leads to another drive
            return os.path.relpath(path.parent.resolve() / path.name, folder.resolve())
        return path

    ways = {key: moved(spec, relative) for key in FILE_KEYS if (spec := config["problem"][key])}
    if ways:
        with atomic_write(folder / LOCATIONS_FILE) as file:
            file.write(yaml.safe_dump(ways, allow_unicode=True).encode())


def located(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Stored settings with a full path for each file: where it was, or else in `folder`, or in the current one."""
    note, folder = folder / LOCATIONS_FILE, folder.resolve()
    ways = yaml.safe_load(note.read_text(encoding="utf-8")) if note.is_file() else {}

    def found(path: Path) -> Path:
        places = Path(os.path.normpath(folder / path)), folder / path.name, Path.cwd() / path.name
        return next(filter(Path.exists, places), places[0])

    return _with_files(config, lambda key, spec: moved(ways.get(key, spec), found))


def require_found(problem: ProblemConfig, keys: Iterable[str]) -> None:
    for key in keys:
        if (spec := getattr(problem, key)) is not None:
            path = split_spec(spec)[0]
            require(path.exists(), f"{path.name} is not in {path.parent}: say where it is with problem.{key}=")


def _with_files(config: dict[str, Any], change: Callable[[str, str], str]) -> dict[str, Any]:
    problem = config.get("problem", {})
    changes = {key: change(key, problem[key]) for key in FILE_KEYS if problem.get(key)}
    return config | {"problem": problem | changes} if changes else config
