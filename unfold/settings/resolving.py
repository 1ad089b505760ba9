"""The one way from what a user says, on the command line or in Python, to checked settings.

What is said is a nested mapping like the settings themselves. The `name` of a problem or a model chooses its preset,
and an `experiment` may choose both.
"""

import threading
from functools import cache
from typing import Any, TypeVar

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_store import ConfigStore
from hydra.types import RunMode
from omegaconf import OmegaConf

from unfold.errors import require, require_choice
from unfold.settings.config import CUSTOM, EvaluateConfig, TrainConfig, merged, preset, presets
from unfold.settings.paths import CONF

Settings = dict[str, Any]
Config = TypeVar("Config", TrainConfig, EvaluateConfig)

ConfigStore.instance().store("unfold_train_schema", TrainConfig)
ConfigStore.instance().store("unfold_evaluate_schema", EvaluateConfig)
_COMPOSING = threading.Lock()  # Hydra's parser and its plugins belong to the whole process


def resolve(schema: type[Config], said: Settings, below: Settings | None = None) -> Config:
    """What is `said`, over the presets that it chooses or over the settings `below`, if those are known already."""
    changes = {key: value for key, value in said.items() if key != "experiment"}
    config = merged(schema, below or _composed(schema.command, _choices(schema.command, said)), changes)
    require(config.command == schema.command, f"these settings belong to {config.command}.py")
    config.problem = config.problem.changed(**said.get("problem", {}))
    return config


def require_own_experiment(command: str, name: str) -> None:
    """Checked before composing, which would only name some key that the other command has."""
    owner = preset("experiment", name)["command"]
    require(owner == command, f"experiment={name} belongs to {owner}.py")


def _choices(command: str, said: Settings) -> tuple[str, ...]:
    """The presets that are asked for, as Hydra's overrides."""
    names = {group: said[group]["name"] for group in ("problem", "model") if "name" in said.get(group, {})}
    if "experiment" in said:
        require_own_experiment(command, said["experiment"])
        names["experiment"] = said["experiment"]
    without = ["~model"] if names.get("model") == CUSTOM and names.pop("model") else []
    for group, name in names.items():
        require_choice(group, name, presets(group))
    return *without, *(f"{group}={name}" for group, name in names.items())


@cache
def _composed(command: str, choices: tuple[str, ...]) -> Any:
    """By a loader of our own: `hydra.compose` needs the global one, which a user's own Hydra app may hold."""
    with _COMPOSING:
        loader = ConfigLoaderImpl(create_config_search_path(str(CONF)))
        composed = loader.load_configuration(command, list(choices), RunMode.RUN)
    return OmegaConf.to_container(OmegaConf.masked_copy(composed, [key for key in composed if key != "hydra"]))
