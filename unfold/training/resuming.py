"""Taking up a stopped run: what may have changed since, and how to tell its user to go on."""

import shlex
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import yaml

from unfold.errors import InputError, require
from unfold.network import checkpoint
from unfold.network.locations import located, require_found
from unfold.operators.dictionaries import same_dictionary
from unfold.operators.structured import Kronecker
from unfold.priors import Prior
from unfold.problems.source import Source
from unfold.settings.config import FILE_KEYS, TrainConfig, completed, differences, merged

MAY_CHANGE = ("device", "out", "resume", "training.devices", "training.cuda_graph", "training.compile")


def stored_config(folder: str | Path) -> TrainConfig:
    path = Path(folder).expanduser() / checkpoint.CONFIG_FILE
    require(path.is_file(), f"there is no run to resume in {folder}")
    return merged(TrainConfig, located(completed(yaml.safe_load(path.read_text(encoding="utf-8"))), path.parent))


def state_to_resume(config: TrainConfig, settings: dict[str, Any]) -> dict[str, Any]:
    """The stopped run's state; empty for a new run, or one that was stopped before its first round ended."""
    if config.resume is None:
        return {}
    folder = Path(config.resume).expanduser()
    same_folder = config.out is None or Path(config.out).expanduser().resolve() == folder.resolve()
    require(same_folder, "a resumed run stays in its own folder: leave out= away")
    path = folder / checkpoint.STATE_FILE
    state = checkpoint.read(path) if path.exists() else {}
    require(state or not (folder / checkpoint.MODEL_FILE).exists(), f"the run in {folder} has already finished")
    before = state["config"] if state else asdict(stored_config(folder))
    # Files may have moved: their contents are compared later.
    files = [f"problem.{key}" for key in FILE_KEYS if before["problem"][key] and settings["problem"][key]]
    changes = [line for line in differences(before, settings) if line.split()[0] not in (*MAY_CHANGE, *files)]
    if changes:
        raise InputError(f"cannot resume {folder} with other settings: {'; '.join(changes[:4])}")
    require_found(config.problem, ("signal_file", "dictionary_file") if state else FILE_KEYS)  # the state holds A
    return state


def require_same_data(state: dict[str, Any], problem: Source) -> None:
    """What the settings cannot tell: arrays and priors given in Python, and the contents of files."""
    before, now = state["setting"], problem.facts
    same = {
        "the example signals have": before["fingerprint"] == now.fingerprint,
        "the matrix has": problem.true_A is None or torch.equal(problem.true_A, state["true_matrix"]),
        "the dictionary has": same_dictionary(
            state["dictionary"] and Kronecker(state["dictionary"]), problem.dictionary
        ),
        "the prior has": not problem.sparse or Prior(**before["prior"]) == now.prior,
    }
    for what, unchanged in same.items():
        require(unchanged, f"cannot resume: {what} changed since the run began")


def hint(folder: Path) -> str:
    """What to type, quoted for this system's shell."""
    word = f"resume={folder}"
    return subprocess.list2cmdline([word]) if sys.platform == "win32" else shlex.quote(word)
