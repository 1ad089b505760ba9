"""`unfold.formulas` on single floats, inlined so that the loops around them vectorise."""

import math
from collections.abc import Callable
from functools import cache, wraps
from types import FunctionType, ModuleType
from typing import Any

import numba
import numpy as np
import torch
from numba.extending import overload

from unfold import algebra
from unfold.kernels.numba_tools import BARE, REORDERED

INLINE: Any = {**BARE, "forceinline": True, "fastmath": REORDERED}
inline: Any = numba.njit(**INLINE)
ZERO, ONE = np.float32(0), np.float32(1)  # beside a Python number, Numba would widen single precision to double


def _series(real: Any, whole: Any, log_terms: int, exp_terms: int) -> tuple[Any, Any]:
    """A logarithm and an exponential that are accurate to rounding. Numba vectorises no library calls."""
    shift, bias, largest = np.finfo(real).nmant, np.finfo(real).maxexp - 1, real(-np.log(np.finfo(real).tiny))
    ln2, half, root_half_bits = real(math.log(2)), real(0.5), real(0.5**0.5).view(whole)
    odd = tuple(real(2 / (2 * k + 1)) for k in reversed(range(log_terms)))
    factorials = tuple(real(1 / math.factorial(k)) for k in reversed(range(exp_terms)))
    options: dict[str, Any] = INLINE | {"fastmath": {"contract", "arcp"}}
    in_order: Any = numba.njit(**options)

    @in_order
    def polynomial(coefficients: tuple, t: Any) -> Any:
        value = coefficients[0]
        for coefficient in coefficients[1:]:
            value = value * t + coefficient
        return value

    @in_order
    def log(value: Any) -> Any:
        """For a positive, normal value = 2^k m with m near 1, and log m = 2 atanh((m - 1) / (m + 1))."""
        bits = real(value).view(whole)
        k = whole(whole(bits - root_half_bits) >> shift)
        m = whole(bits - (k << shift)).view(real)
        t = (m - ONE) / (m + ONE)
        return real(k) * ln2 + t * polynomial(odd, t * t)

    @in_order
    def exp(value: Any) -> Any:
        """For a value = k log 2 + t with t near 0. It stays within the normal numbers."""
        value = _clamp(real(value), ONE - largest, largest - ONE)
        k = np.floor(value * (ONE / ln2) + half)
        return polynomial(factorials, value - k * ln2) * whole((whole(k) + bias) << shift).view(real)

    return log, exp


@inline
def _clamp_min(value: Any, low: Any) -> Any:
    return low if value < low else value


@inline
def _clamp_max(value: Any, high: Any) -> Any:
    return high if value > high else value


@inline
def _clamp(value: Any, low: Any, high: Any) -> Any:
    return _clamp_max(_clamp_min(value, low), high)


@inline
def _where(condition: Any, value: Any, other: Any) -> Any:
    return value if condition else other


@inline
def abs2(z: Any) -> Any:
    return (np.conj(z) * z).real


single_log, single_exp = _series(np.float32, np.int32, 4, 7)


def _twins(log: Any, exp: Any) -> dict[Any, Any]:
    twins: dict[Any, Any] = {torch.log: log, torch.exp: exp, torch.sigmoid: inline(lambda x: ONE / (ONE + exp(-x)))}
    twins |= {torch.clamp: _clamp, torch.clamp_min: _clamp_min, torch.clamp_max: _clamp_max, torch.where: _where}
    twins |= {algebra.abs2: abs2, torch.pow: inline(lambda value, power: value if power == ONE else value**power)}
    return twins | {torch.maximum: _clamp_min, torch.minimum: _clamp_max, torch.sqrt: np.sqrt}


TWINS = {np.float32: _twins(single_log, single_exp), np.float64: _twins(*_series(np.float64, np.int64, 10, 13))}


@cache
def on_floats(module: ModuleType) -> ModuleType:
    """Let kernels call this module's functions. Each works in double precision if any argument is a double."""
    for formula in vars(module).values():
        if isinstance(formula, FunctionType) and formula.__module__ == module.__name__:
            overload(formula, jit_options=INLINE)(_chooser(formula))
    return module


def _chooser(formula: FunctionType) -> Callable[..., FunctionType]:
    @wraps(formula)
    def choose(*types: Any) -> Any:
        real = np.float64 if any(map(_is_double, types)) else np.float32

        def twin(value: Any) -> Any:
            if type(value) in (int, float):
                return real(value)
            return TWINS[real].get(value, value) if callable(value) else value

        code = formula.__code__.replace(co_consts=tuple(map(twin, formula.__code__.co_consts)))
        return wraps(formula)(FunctionType(code, {name: twin(value) for name, value in formula.__globals__.items()}))

    return choose


def _is_double(kind: Any) -> bool:
    if isinstance(kind, numba.types.Record):
        return any(_is_double(field.type) for field in kind.fields.values())
    return kind == numba.float64 or any(map(_is_double, getattr(kind, "types", ())))  # those of a tuple
