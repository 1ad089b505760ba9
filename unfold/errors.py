"""The one exception that users are meant to read."""

import inspect
from collections.abc import Callable, Collection
from numbers import Real
from typing import Any


class InputError(ValueError):
    """Bad input. The message is one line that names the cause; the commands print it without a traceback."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def require_choice(what: str, name: object, choices: Collection[str]) -> None:
    require(isinstance(name, str) and name in choices, f"unknown {what} {name!r}: choose from {', '.join(choices)}")


def checked_call(what: str, build: Callable, known: dict[str, Any], options: dict[str, Any], prefix: str = "") -> Any:
    """`build` with whatever it takes of the `known` arguments. Its others are the options, typed by annotation."""
    parameters = inspect.signature(build).parameters
    names = [name for name in parameters if name not in known]
    for name, value in options.items():
        require(name in names, f"{what} has no option {name!r}: it takes {', '.join(names) or 'none'}")
        require(_fits(value, parameters[name].annotation), f"{prefix}{name} of {what} cannot be {value!r}")
    return build(**{name: value for name, value in known.items() if name in parameters}, **options)


def _fits(value: object, kind: Any) -> bool:
    """A whole number is a float and a bool is no number. No number is negative."""
    if not isinstance(value, Real):
        return isinstance(value, kind)
    fits = isinstance(value, kind) or isinstance(0.0, kind)
    return fits and float(value) >= 0 and (kind is bool or not isinstance(value, bool))
