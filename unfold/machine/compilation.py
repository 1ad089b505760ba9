"""torch.compile with the fallback that it lacks."""

import itertools
import warnings
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch

from unfold.errors import InputError

_SERIAL = itertools.count()


class Compiled:
    """A function under `torch.compile(**options)`. If compiling fails, it warns once and goes on uncompiled."""

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        self.function, self.options, self.failed = function, options, False
        self.variants: dict[object, Callable[..., Any]] = {}
        try:
            torch.compile(function, **options)  # only checks the options
        except (TypeError, RuntimeError) as error:
            raise InputError(f"bad option for torch.compile: {_first_line(error)}") from None

    def __getstate__(self) -> dict[str, Any]:
        """A copy compiles anew."""
        return vars(self) | {"variants": {}}

    def __call__(self, *arguments: Any, variant: object = None) -> Any:
        """Each `variant` has compiled code of its own."""
        if self.failed:
            return self.function(*arguments)
        try:
            if variant in self.variants:
                return self.variants[variant](*arguments)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")  # they are left off on purpose
                self.variants[variant] = torch.compile(_renamed(self.function), **self.options)
                return self.variants[variant](*arguments)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a missing compiler, header or library each fails in a way of its own
            cause = _first_line(error)
        result = self.function(*arguments)  # raises if the function itself is at fault
        self.failed = True
        warnings.warn(f"torch.compile failed, so the network runs uncompiled: {cause}", RuntimeWarning, stacklevel=2)
        return result


def _renamed(function: Callable[..., Any]) -> Callable[..., Any]:
    """A copy with code of its own. Torch compiles one piece of code eight times at most, for all networks together."""
    code = function.__code__.replace(co_name=f"{function.__name__}_{next(_SERIAL)}")
    return FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)


def _first_line(error: Exception) -> str:
    error = getattr(error, "inner_exception", error)
    return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0][:200]
