"""Running a command under Hydra, and finding out what its user typed."""

import os
import re
import sys
from collections.abc import Callable
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any, get_args, get_origin, get_type_hints

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from unfold.cli.failures import one_line_errors
from unfold.errors import InputError
from unfold.settings.config import FILE_KEYS, merged, presets, uninterpolated
from unfold.settings.paths import CONF
from unfold.settings.resolving import Settings

PATH_KEYS = ("out", "resume", "checkpoint", *(f"problem.{key}" for key in FILE_KEYS))


def launch(schema: Any, task: Callable[[Settings, Settings], object]) -> None:
    """Run `task` on what was typed and on what Hydra composed with it: once, or for each job of a multirun."""
    flags = [argument for argument in sys.argv[1:] if argument in ("-m", "--multirun")]  # Hydra wants them first
    others = [_bracketed(argument, schema, bool(flags)) for argument in sys.argv[1:] if argument not in flags]
    sys.argv[1:] = flags + [_quoted(argument, bool(flags)) for argument in others]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # let errors through, to be shortened here

    def job(composed: DictConfig) -> None:  # launchers pickle it, which a context manager as a decorator prevents
        with one_line_errors():
            settings: Any = OmegaConf.to_container(composed, resolve=True)
            task(_typed(settings), settings)

    with one_line_errors():
        try:
            _require_swept_types(schema, others if flags else [])
            hydra.main(str(CONF), schema.command, version_base="1.3")(job)()
        except (HydraException, OmegaConfBaseException) as error:
            raise InputError(_shortened(error)) from None


def _require_swept_types(schema: Any, arguments: list[str]) -> None:
    """Refuse a wrong value in a multirun's plain lists of numbers before the first job, not when its own starts."""
    for key, _, values in (argument.partition("=") for argument in arguments):
        if _types_of(key, schema) & {int, float, bool} and re.fullmatch(r"[\w.,+-]+", values):
            for value in values.split(","):
                merged(schema, OmegaConf.to_container(OmegaConf.from_dotlist([f"{key}={value}"])))


def _types_of(key: str, schema: Any) -> set[Any]:
    """A setting's annotation and its parts."""
    for part in key.split("."):
        schema = get_type_hints(schema).get(part) if is_dataclass(schema) else None
    return {schema, *get_args(schema)}


def _typed(composed: Settings) -> Settings:
    """The settings that this job's command line names. In a multirun, each job also gets a folder of its own."""
    job, said = HydraConfig.get(), Settings()
    for override in job.overrides.task:
        group, key, *_ = *override.partition("=")[0].lstrip("+~").split("."), "name"  # model=lamp says model.name
        value = composed.get(group, job.runtime.choices.get(group))
        if isinstance(value, dict) and key in value:
            value = said.get(group, {}) | {key: value[key]}
        said[group] = value
    if job.mode == RunMode.MULTIRUN and "resume" not in said:
        said["out"] = Path(said["out"], str(job.job.num)) if said.get("out") else job.runtime.output_dir
    return said


def _bracketed(argument: str, schema: Any, sweeping: bool) -> str:
    """Take a list without its brackets, where the setting is one."""
    key, _, value = argument.partition("=")
    is_list = any(get_origin(kind) is list for kind in _types_of(key, schema))
    if not is_list or value in ("", "null") or value[0] in "[$":
        return argument
    return f"{key}=" + ",".join(f"[{item}]" for item in (value.split(",") if sweeping else [value]))


def _quoted(argument: str, sweeping: bool) -> str:
    """Quote a path, which Hydra's grammar would reject, split at commas or read as a number.

    In a multirun, commas separate the jobs' paths unless the whole text names a file.
    """
    key, equals, value = argument.partition("=")
    already = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
    if not equals or key.lstrip("+") not in PATH_KEYS or already or value == "null":
        return argument
    paths = filter(None, (value, value.rpartition(":")[0]))
    listed = sweeping and key != "out" and not any(Path(path).exists() for path in paths)
    return f"{key}=" + ",".join(_literal(path) for path in (value.split(",") if listed else [value]))


def _literal(text: str) -> str:
    escaped = re.sub(r"(\\*)('|$)", lambda match: 2 * match[1] + ("\\'" if match[2] else ""), uninterpolated(text))
    return f"'{escaped}'"


def _shortened(error: Exception) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if match := re.match(r"Could not override '(.*?)'\.$", lines[0]):
        return f"there is no setting {match[1]!r}: --help lists them"
    if match := re.search(r"Could not find '(.*)/(.*)'", lines[0]):
        return f"unknown {match[1]} {match[2]!r}: choose from {', '.join(presets(match[1]))}"
    if match := re.match(r"Ambiguous value for argument '(.*)'", lines[0]):
        return f"{match[1]} gives several values: add --multirun to run a job for each"
    return lines[0]
