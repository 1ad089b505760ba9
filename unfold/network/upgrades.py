"""From each released format of checkpoints to the next. What stands here describes old files, and never changes."""

from collections.abc import Callable
from typing import Any

_POWER_LAW = {"odds": 20.0, "odds_per_degree": 1.0, "width": 8.0, "exponent": 6.0, "noise_exponent": 0.0, "floor": 0.1}
_VAMP_SBL = {"onsager": 1.0, "damping": 0.0, "var": 1.0, "temperature": 1.0, "noise_rate": 0.5, "prior_rate": 0.5}
_EXACT_SBL = {"surprise": 1.3, "pruning": 0.15, "growth": 0.0, "floor": 1e-3, "noise_rate": 0.5, "noise_growth": 0.0}
_SITES = {"noise": 1.0, "temperature": 1.0, "bias": 0.0, "push": 1.0, "var": 1.0, "spread": 1.0}
_SITES |= {"keep_mean": 0.0, "var_step": 1.0, "count": 0.0, "count_slack": 0.5}
_ISTA = {"step": 1.0, "threshold": 1.0}


def _name_the_gains(stored: dict[str, Any]) -> dict[str, Any]:
    """Format 1 left the names, the order and the starts of the gains to the code."""
    model, setting, power_law = stored["config"]["model"], stored["setting"], _POWER_LAW
    if model.get("neighbours") or model.get("profile"):
        degrees = setting["snapshots"] * (2 if setting["is_complex"] else 1)
        power_law = _POWER_LAW | {"odds_per_degree": 0.1 / degrees, "width": 1.0}
        power_law |= {"exponent": 1.5 / degrees, "floor": 0.01}
    slots = {
        "lamp_sbl": {
            "gains": {"step": 1.0, "onsager": 1.0},
            "update.gains": {"r_var": 1.0},
            "update.m_step.gains": power_law,
        },
        "vamp_sbl": {"gains": _VAMP_SBL, "m_step.gains": power_law},
        "exact_sbl": {"m_step.gains": _EXACT_SBL},
        "vampire": {"gains": _SITES},
        "seq_vampire": {"gains": _SITES},
        "lvamp": {"gains": {"noise": 1.0, "temperature": 1.0, "bias": 0.0, "var": 1.0}},
        "lamp": {"gains": {"step": 1.0, "temperature": 1.0, "bias": 0.0, "output": 1.0}},
        "lista": {"gains": _ISTA},
        "alista": {"gains": _ISTA},
    }.get(model["name"], {})
    layers = range(1 if model["tied"] else stored["config"]["layers"])
    return stored | {"gains": {f"layers.{layer}.{slot}": starts for layer in layers for slot, starts in slots.items()}}


UPGRADES: list[Callable[[dict[str, Any]], dict[str, Any]]] = [_name_the_gains]  # the first takes format 1 to 2
VERSION = len(UPGRADES) + 1


def upgraded(stored: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint of any released format in the newest."""
    for upgrade in UPGRADES[stored["version"] - 1 :]:
        stored = upgrade(stored)
    return stored | {"version": VERSION}
