"""The one way from what a user says, on the command line or in Python, to checked settings.

What is said is a nested mapping like the settings themselves. The `name` of a problem or a model chooses its preset,
and an `experiment` may choose both.
"""

import threading
from dataclasses import asdict
from functools import cache
from typing import Any, TypeVar

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_store import ConfigStore
from hydra.types import RunMode
from omegaconf import OmegaConf

from unfold.errors import require, require_choice
from unfold.settings.config import CUSTOM, EvaluateConfig, TrainConfig, merged, presets
from unfold.settings.paths import CONF

Settings = dict[str, Any]
Config = TypeVar("Config", TrainConfig, EvaluateConfig)

# Hydra gets the defaults without their types. Those are checked once, in `resolve`, whichever door was taken.
ConfigStore.instance().store("unfold_train_defaults", asdict(TrainConfig()))
ConfigStore.instance().store("unfold_evaluate_defaults", asdict(EvaluateConfig()))
_COMPOSING = threading.Lock()  # Hydra's parser and its plugins belong to the whole process


def resolve(schema: type[Config], said: Settings, below: Settings | None = None) -> Config:
    """What is `said`, over the presets that it chooses or over the settings `below`, if those are known already."""
    below = below or _composed(schema.command, _choices(said))
    require(below["command"] == schema.command, f"this experiment belongs to {below['command']}.py")
    config = merged(schema, below, {key: value for key, value in said.items() if key != "experiment"})
    config.problem = config.problem.changed(**said.get("problem", {}))
    return config


def _choices(said: Settings) -> tuple[str, ...]:
    """The presets that are asked for, as Hydra's overrides."""
    names = {group: said[group].get("name") for group in ("problem", "model") if isinstance(said.get(group), dict)}
    names["experiment"] = said.get("experiment")
    for group, name in names.items():
        if name is not None and (group, name) != ("model", CUSTOM):
            require_choice(group, name, presets(group))
    return tuple(f"~{group}" if name == CUSTOM else f"{group}={name}" for group, name in names.items() if name)


@cache
def _composed(command: str, choices: tuple[str, ...]) -> Settings:
    """By a loader of our own: `hydra.compose` needs the global one, which a user's own Hydra app may hold."""
    with _COMPOSING:
        loader = ConfigLoaderImpl(create_config_search_path(str(CONF)))
        composed = loader.load_configuration(command, list(choices), RunMode.RUN)
    settings: Any = OmegaConf.to_container(composed)
    return {key: value for key, value in settings.items() if key != "hydra"}
