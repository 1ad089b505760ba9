"""The one exception that users are meant to read."""

from collections.abc import Collection
from numbers import Real
from typing import Any


class InputError(ValueError):
    """Bad input. The message is one line that names the cause; the commands print it without a traceback."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def require_choice(what: str, name: object, choices: Collection[str]) -> None:
    require(isinstance(name, str) and name in choices, f"unknown {what} {name!r}: choose from {', '.join(choices)}")


def require_option(what: str, value: object, kind: Any) -> None:
    """The value is of that type, where a whole number is a float and a bool is no number. No number is negative."""
    fits = isinstance(value, kind) or (isinstance(value, Real) and isinstance(0.0, kind))
    if isinstance(value, Real):
        fits = fits and float(value) >= 0 and (kind is bool or not isinstance(value, bool))
    require(fits, f"{what} cannot be {value!r}")
