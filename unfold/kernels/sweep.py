"""The layers' `factorise` and `sweep`, by a fused kernel where one applies, or else by that definition.

A kernel applies when no gradient is needed and nothing is being traced, for real data with one snapshot, B = A^T, gains
that the batch shares, the built-in prior and crossovers, and as many rows as the device's kernel takes.
"""

import math
from functools import cache, lru_cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from unfold.algebra import in_double
from unfold.formulas import Scalar
from unfold.layers.parts import sweep as definition
from unfold.layers.parts.crossovers import AbsCrossover, BoundedCrossover, KeepCrossover, Sites, VampireCrossover
from unfold.layers.parts.sweep import Linear, Rule
from unfold.priors import Posterior, Prior

VAMPIRE, KEEP, ABS, BOUNDED = range(4)
KINDS: dict[type, int] = {VampireCrossover: VAMPIRE, KeepCrossover: KEEP, AbsCrossover: ABS, BoundedCrossover: BOUNDED}
COUNTED_KEYS = 256  # sorting by counting takes N^2 steps


class RuleArrays(NamedTuple):
    """A `Rule` as numbers. The prior is in multiples of `unit`, the RMS of a non-zero."""

    kind: int
    gains: Tensor  # temperature, push, var, spread, keep_mean, var_step
    scale: Tensor  # unit, 1 / unit, the log-odds of a non-zero, the prior's largest power
    components: Tensor  # (K, 3): log weight, mean, variance
    table: Tensor  # the VAMPire crossover's
    log_odds_shift: Tensor


def factorise(A: Tensor, y: Tensor, noise_var: Tensor, sites: Sites, with_s: bool) -> Linear:
    kernels = _kernels(A, y, noise_var, *sites)
    if kernels is None or A.shape[1] > kernels.MAX_FACTORISED_ROWS:
        return definition.factorise(A, y, noise_var, sites, with_s)
    (batch, _, M), N = y.shape, A.shape[2]
    residual = y.to(torch.float64, memory_format=torch.contiguous_format, copy=True)
    linear = Linear(residual.new_empty(batch, M, M), residual, residual.new_empty(batch, 1, N) if with_s else None)
    noise_var = in_double(noise_var).expand(batch, 1, 1).contiguous()
    kernels.factorise(A.contiguous(), noise_var, Sites(*(in_double(field).contiguous() for field in sites)), linear)
    return linear


def sweep(
    A: Tensor, B: Tensor | None, order: Tensor, rule: Rule, posterior: Posterior, sites: Sites, linear: Linear
) -> tuple[Posterior, Sites, Linear]:
    kernels = _kernels(A, linear.residual, linear.inverse, rule.log_odds_shift, *rule.gains, *posterior, *sites)
    if kernels is None or B is not None or not _is_built_in(rule):
        return definition.sweep(A, B, order, rule, posterior, sites, linear)

    # The kernels update these copies in place. Only C^-1 is worth reading from one tensor and writing to another.
    inverse, residual, s = linear
    posterior, sites = Posterior(*map(_copy, posterior)), Sites(*(_copy(in_double(field)) for field in sites))
    linear = Linear(inverse.new_empty(inverse.shape), _copy(residual), None if s is None else _copy(s))
    kernels.sweep(A.contiguous(), order.contiguous(), _arrays(rule), inverse.contiguous(), posterior, sites, linear)
    return posterior, sites, linear


def argsort(keys: Tensor) -> Tensor:
    """A stable sort of each row. Torch's takes a tenth of an ascending sweep's time on the CPU."""
    if _is_tracing() or not keys.is_cpu or keys.shape[1] > COUNTED_KEYS:
        return keys.argsort(stable=True)
    return import_module("unfold.kernels.sweep_numba").argsort(in_double(keys.detach()).contiguous())


def _is_tracing() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def _kernels(A: Tensor, y: Tensor, *others: Scalar) -> ModuleType | None:
    """The kernels that can take these inputs, if any."""
    if _is_tracing():
        return None
    tensors = [value for value in (A, y, *others) if isinstance(value, Tensor)]
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return None
    if y.shape[1] > 1 or any(tensor.dtype not in (torch.float32, torch.float64) for tensor in tensors):
        return None
    kernels = _device_kernels(A.device)
    return kernels if kernels is not None and A.shape[1] <= kernels.MAX_ROWS else None


@cache
def _device_kernels(device: torch.device) -> ModuleType | None:
    if device.type == "cpu":
        return import_module("unfold.kernels.sweep_numba")
    nvidia = device.type == "cuda" and not torch.version.hip  # the kernels set a limit on registers that ROCm lacks
    if nvidia and find_spec("triton") and torch.cuda.get_device_capability(device) >= (8, 0):
        kernels = import_module("unfold.kernels.sweep_triton")
        return kernels if kernels.can_launch(device) else None
    return None


def _is_built_in(rule: Rule) -> bool:
    shared_gains = not any(isinstance(gain, Tensor) and gain.dim() for gain in rule.gains)
    return shared_gains and type(rule.crossover) in KINDS and type(rule.crossover.prior) is Prior


def _arrays(rule: Rule) -> RuleArrays:
    crossover, gains, shift = rule
    prior, unit = crossover.prior, math.sqrt(crossover.prior.active_power)
    used = gains.temperature, gains.push, gains.var, gains.spread, gains.keep_mean, gains.var_step
    components = tuple((math.log(weight), mean / unit, var / unit**2) for weight, mean, var in prior.components)
    return RuleArrays(
        KINDS[type(crossover)],
        torch.stack([in_double(gain) if isinstance(gain, Tensor) else _constant(gain, shift.device) for gain in used]),
        _constant((unit, 1 / unit, prior.log_odds, prior.largest_power / unit**2), shift.device),
        _constant(components, shift.device),
        in_double(crossover.table) if isinstance(crossover, VampireCrossover) else _constant((0.0,), shift.device),
        shift.contiguous(),
    )


@lru_cache(maxsize=1024)
def _constant(values: float | tuple, device: torch.device) -> Tensor:
    """Kept, because a copy to the GPU would make every iteration wait for the one before it."""
    return torch.tensor(values, dtype=torch.float64, device=device)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)
