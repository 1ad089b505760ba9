"""`unfold.formulas` for Triton, which compiles a function from its source and looks up its names."""

# Triton gives annotations a meaning of its own.
# mypy: allow-untyped-defs

from types import FunctionType, ModuleType
from typing import Any

import torch
import triton
import triton.language as tl

from unfold import algebra


def on_triton(module: ModuleType) -> ModuleType:
    """A copy of the module whose functions and numbers a Triton kernel can use, on real data."""
    twin = ModuleType(module.__name__)
    names = vars(twin)
    names["tl"] = tl
    for name, value in vars(module).items():
        if isinstance(value, FunctionType) and value.__module__ == module.__name__:
            names[name] = triton.jit(FunctionType(value.__code__, names))
        elif not name.startswith("__"):
            names[name] = tl.constexpr(value) if isinstance(value, int | float) else TWINS.get(value, value)
    return twin


# Triton's interpreter replaces the functions of `tl` while it runs, so each is looked up when it is called.
@triton.jit
def _log(value):
    return tl.log(value)


@triton.jit
def _exp(value):
    return tl.exp(value)


@triton.jit
def _sqrt(value):
    return tl.sqrt(value)


@triton.jit
def _abs2(value):
    return value * value


@triton.jit
def _pow(value, exponent):
    if exponent != 1:
        value = tl.exp(exponent * tl.log(value))
    return value


@triton.jit
def _where(condition, value, other):
    return tl.where(condition, value, other)


@triton.jit
def _larger(value, other):
    return tl.maximum(value, other)


@triton.jit
def _smaller(value, other):
    return tl.minimum(value, other)


TWINS: dict = {Any: tl.tensor, algebra.abs2: _abs2, torch.log: _log, torch.exp: _exp, torch.sqrt: _sqrt}
TWINS |= {torch.pow: _pow, torch.where: _where, torch.maximum: _larger}
TWINS |= {torch.clamp_min: _larger, torch.clamp_max: _smaller}
