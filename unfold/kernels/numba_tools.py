"""How the CPU kernels are compiled, and a logarithm and an exponential for their single-precision loops.

These two are short series, accurate to rounding, because Numba vectorises no library calls.
"""

import math
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numba
import numpy as np

f32, i32 = np.float32, np.int32

OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}}
LN2 = f32(math.log(2))
ROOT_HALF_BITS = f32(0.5**0.5).view(i32)


def kernel(function: Callable[..., Any] | None = None, *, foreign: object = None, **options: Any) -> Any:
    """A decorator that compiles with `OPTIONS` and `options`, and caches on disk if any folder can be written.

    Numba notices changes only in the function's own file. So the cache's name reflects this file too, and `foreign`:
    whatever else is compiled in, such as another module's constants or source.
    """
    if function is None:
        return partial(kernel, foreign=foreign, **options)
    function.__qualname__ += f"_{zlib.crc32(Path(__file__).read_bytes() + repr(foreign).encode()):x}"
    compiled = numba.njit(**OPTIONS | options)(function)
    with suppress(RuntimeError):
        compiled.enable_caching()
    return compiled


@kernel
def log(value: Any) -> Any:
    """For a positive, normal value = 2^k m with m near 1, and log m = 2 atanh((m - 1) / (m + 1))."""
    bits = f32(value).view(i32)
    k = i32((bits - ROOT_HALF_BITS) >> 23)
    m = i32(bits - (k << 23)).view(f32)
    t = (m - f32(1)) / (m + f32(1))
    t2 = t * t
    return f32(k) * LN2 + t * (f32(2) + t2 * (f32(2 / 3) + t2 * (f32(2 / 5) + t2 * f32(2 / 7))))


@kernel
def exp(value: Any) -> Any:
    """For a value = k log 2 + t with t near 0. The caller keeps it between -87 and 88."""
    k = np.floor(value * f32(1 / LN2) + f32(0.5))
    t = value - k * LN2
    series = f32(1 / 6) + t * (f32(1 / 24) + t * (f32(1 / 120) + t * f32(1 / 720)))
    return (f32(1) + t * (f32(1) + t * (f32(0.5) + t * series))) * i32((i32(k) + i32(127)) << 23).view(f32)
