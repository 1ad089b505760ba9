"""How the CPU kernels are compiled and cached, and when a call waits for that."""

import logging
import zlib
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numba
from numba.core import event

from unfold.machine.arithmetic import calls_finished

OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}}
REORDERED = {"contract", "reassoc", "arcp", "nsz"}  # lets sums vectorise, but keeps NaN and infinity
# For what only kernels call, and what allocates nothing. Without reference counts it compiles and runs twice as fast.
BARE: dict[str, Any] = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
stage: Any = numba.njit(fastmath=REORDERED, **BARE)

LARGE_JOB = 2**16  # entries of x
MOST_PASSED_UP = 8  # calls of the user's

_kernels: set[object] = set()
_passed_up: set[int] = set()
_may_wait = ContextVar("may_wait", default=True)


def kernel(function: Callable[..., Any] | None = None, *, foreign: tuple = (), **options: Any) -> Any:
    """A decorator that compiles with `OPTIONS` and `options`, and caches on disk if any folder can be written.

    Numba notices changes only in the function's own file. So the cache's name reflects this file and `floats` too, and
    `foreign`: the other modules and constants that are compiled in.
    """
    if function is None:
        return partial(kernel, foreign=foreign, **options)
    files = [Path(__file__), Path(__file__).with_name("floats.py")]
    files += [Path(str(part.__file__)) for part in foreign if isinstance(part, ModuleType)]
    constants = repr([part for part in foreign if not isinstance(part, ModuleType)])
    function.__qualname__ += f"_{zlib.crc32(b''.join(map(Path.read_bytes, files)) + constants.encode()):x}"
    compiled = numba.njit(**OPTIONS | options)(function)
    with suppress(RuntimeError, AttributeError):  # no such folder, or NUMBA_DISABLE_JIT
        compiled.enable_caching()
    _kernels.add(compiled)
    return compiled


def attempt(work: Callable[[], object], entries: int) -> bool:
    """Do `work`, which calls kernels, on an x of so many entries. False says that the caller must use torch instead.

    That is so if a kernel is not in the cache and the job is small, unless several calls before have passed one up.
    """
    if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
        return False
    token = _may_wait.set(entries >= LARGE_JOB)
    try:
        work()
    except _NotCompiled:
        return False
    finally:
        _may_wait.reset(token)
    return True


class _NotCompiled(Exception):
    pass


class _Watch(event.Listener):
    """Numba tells it of each function that it is about to compile, having found none in the cache."""

    def on_start(self, started: event.Event) -> None:
        if started.data["dispatcher"] in _kernels:
            if not _may_wait.get() and len(_passed_up - {call := calls_finished()}) < MOST_PASSED_UP:
                _passed_up.add(call)
                raise _NotCompiled
            _announce()

    def on_end(self, ended: event.Event) -> None:
        pass


@cache
def _announce() -> None:
    logging.getLogger("unfold").warning(
        "unfold is compiling a kernel. That takes up to half a minute, once per machine."
    )


event.register("numba:compile", _Watch())
