"""The one exception that users are meant to read."""

from collections.abc import Collection


class InputError(ValueError):
    """Bad input. The message is one line that names the cause; the commands print it without a traceback."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def require_choice(what: str, name: object, choices: Collection[str]) -> None:
    require(isinstance(name, str) and name in choices, f"unknown {what} {name!r}: choose from {', '.join(choices)}")
