"""Sequential updates of the linear stage: their definition in plain torch, and the choice of a kernel in its place.

The paper's rank-one updates (15), (16) are applied to C^-1, which is M x M, and always in double precision: single
precision fails from about 50 dB on. Coordinates go in blocks, so that a large C^-1 is touched once per block.

A kernel applies when no gradient is needed and nothing is being traced, for gains that the batch shares, the built-in
prior and crossovers, and the problems that the device's kernel takes.
"""

import math
from functools import cache, lru_cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from unfold.algebra import abs2, in_double, product
from unfold.formulas import Scalar
from unfold.kernels.sequential import Linear, RuleArrays, RuleGains, Sites
from unfold.layers.parts import gaussian
from unfold.layers.parts.crossovers import Crossover, SiteGains
from unfold.machine.arithmetic import is_watched
from unfold.priors import Posterior, Prior

BLOCK = 20


class Rule(NamedTuple):
    """How one coordinate is updated."""

    crossover: Crossover
    gains: SiteGains
    log_odds_shift: Tensor  # (batch, 1, N)

    def is_built_in(self) -> bool:
        shared_gains = not any(isinstance(gain, Tensor) and gain.dim() for gain in self.gains)
        return shared_gains and type(self.crossover) is Crossover and type(self.crossover.prior) is Prior

    def arrays(self, dtype: torch.dtype) -> RuleArrays:
        crossover, gains, shift = self
        prior, unit, device = crossover.prior, math.sqrt(crossover.prior.active_power), shift.device
        used = [getattr(gains, name) for name in RuleGains._fields]
        components = tuple((math.log(weight), mean / unit, var / unit**2) for weight, mean, var in prior.components)
        return RuleArrays(
            crossover.kind,
            torch.stack([in_double(gain) if isinstance(gain, Tensor) else _constant(gain, device) for gain in used]),
            _constant((unit, 1 / unit, prior.log_odds, prior.largest_power / unit**2), device),
            _constant(components, device, dtype),
            _constant((0.0,), device) if crossover.table is None else in_double(crossover.table),
            shift.contiguous(),
        )


def factorise(A: Tensor, y: Tensor, noise_var: Tensor, sites: Sites, with_s: bool) -> Linear:
    """The linear stage from scratch: lines 2 and 3 of Algorithm 1."""
    (batch, _, M), noise_var, kernels = y.shape, in_double(noise_var), _kernels(A, None, y, noise_var, *sites)
    if kernels and M <= kernels.MAX_FACTORISED_ROWS:
        residual, s = _copy(in_double(y)), sites.var.new_empty(sites.var.shape) if with_s else None
        linear, sites = Linear(residual.new_empty(batch, M, M), residual, s), Sites(*map(_copy, sites))
        if kernels.factorise(A.contiguous(), noise_var.expand(batch, 1, 1).contiguous(), sites, linear):
            return linear

    A = in_double(A)
    factor = gaussian.covariance_factor(A, sites.var, noise_var)
    root = gaussian.whiten(factor, torch.eye(M, dtype=A.dtype, device=A.device).expand_as(factor))
    s = abs2(root @ A).sum(1, keepdim=True) if with_s else None
    return Linear(root.mH @ root, in_double(y) - product(A, sites.mean), s)


def update(
    A: Tensor, B: Tensor | None, order: Tensor, rule: Rule, posterior: Posterior, sites: Sites, linear: Linear
) -> tuple[Posterior, Sites, Linear]:
    """Lines 7 to 19 of Algorithm 1, for the distinct coordinates in `order` (batch, T). B is A^H if None."""
    kernels = _kernels(A, B, linear.residual, linear.inverse, rule.log_odds_shift, *rule.gains, *posterior, *sites)
    if kernels and rule.is_built_in() and not linear.by_torch:
        # The kernels update these copies in place. Only C^-1 is worth reading from one tensor and writing to another.
        start, residual, s = linear.inverse.contiguous(), _copy(linear.residual), linear.s
        fresh = Linear(torch.empty_like(start), residual, None if s is None else _copy(s))
        after = Posterior(*map(_copy, posterior)), Sites(*map(_copy, sites)), fresh
        if kernels.update(A.contiguous(), B, order.contiguous(), rule.arrays(residual.dtype), start, *after):
            return after

    for block in order.split(BLOCK, -1):
        old = Sites(*(_take(field, block) for field in sites))
        columns = in_double(_take(A, block))
        probes = columns if B is None else torch.cat([columns, in_double(_take(B.mH, block))], -1)
        solved = linear.inverse @ probes
        gram = probes.mH @ solved
        block_rule = rule._replace(log_odds_shift=_take(rule.log_odds_shift, block))
        block_posterior, new, weights, mixing = _update_block(gram, linear.residual @ solved.conj(), old, block_rule)

        # Update j takes weights_j u_j u_j^H off C^-1, where u_j is C^-1 a_j after the updates before it.
        solved = solved[..., : block.shape[1]]
        solved = torch.linalg.solve_triangular(mixing, solved, upper=True, left=False, unitriangular=True)
        correction = weights * solved.mH
        s = linear.s
        if s is not None:
            s = s - ((solved.mT @ in_double(A).conj()) * (correction @ in_double(A))).real.sum(1, keepdim=True)
        residual = linear.residual - (new.mean - old.mean) @ columns.mT
        linear = Linear(linear.inverse - solved @ correction, residual, s, by_torch=True)
        posterior = Posterior(*(_put(field, block, part) for field, part in zip(posterior, block_posterior)))
        sites = Sites(*(_put(field, block, part) for field, part in zip(sites, new)))
    return posterior, sites, linear


def argsort(keys: Tensor) -> Tensor:
    """A stable sort of each row. Torch's takes a tenth of an ascending pass's time on the CPU.

    NumPy sorts integers in vector registers, so each key's last bits give way to its index.
    """
    if is_watched() or not keys.is_cpu:
        return keys.argsort(stable=True)
    bits, mask = in_double(keys).numpy(force=True).view(np.int64), (1 << keys.shape[1].bit_length()) - 1
    ranked = np.where(bits < 0, bits ^ np.iinfo(np.int64).max, bits)  # negative floats count backwards
    return torch.from_numpy(np.sort(ranked & ~mask | np.arange(keys.shape[1])) & mask)


def _update_block(gram: Tensor, q: Tensor, old: Sites, rule: Rule) -> tuple[Posterior, Sites, Tensor, Tensor]:
    """The updates within a block, on its Gram matrix under C^-1. Rows of B, if any, follow the columns of A.

    Also returns each update's weight, and how much of u_i it takes off each later C^-1 a_j.
    """
    size, gains, posteriors, sites, weights, mixing = old.var.shape[-1], rule.gains, [], [], [], []
    for j in range(size):
        a, b = slice(j, j + 1), slice(len(gram[0]) - size + j, len(gram[0]) - size + j + 1)
        site = Sites(old.mean[..., a], old.var[..., a])
        response = gram[:, b, a] + 1e-100  # a zero column must not divide by zero
        r = site.mean + q[..., b] / response  # (10)
        error_var = (gram[:, b, b].real + 1e-100) / abs2(response)
        r_var = gains.temperature * gaussian.cavity_var(error_var, site.var)
        posterior = rule.crossover.prior.denoise(r, r_var, rule.log_odds_shift[..., a])  # (6), (12)
        new = rule.crossover(posterior, r, r_var, site, gains)  # (13), (14)

        column, change = gram[..., a], new.var - site.var
        step = 1 / (1 + change * gram[:, a, a].real)
        q = q - step * (new.mean - site.mean + change * q[..., a]) * column.mT  # (15)
        gram = gram - (step * change * column) * column.mH  # (16)
        posteriors.append(posterior)
        sites.append(new)
        weights.append(step * change)
        mixing.append(weights[-1] * column[:, :size].mH)
    posterior = Posterior(*(torch.cat(field, -1) for field in zip(*posteriors)))
    return posterior, Sites(*(torch.cat(f, -1) for f in zip(*sites))), torch.cat(weights, 1), torch.cat(mixing, 1)


def _take(field: Tensor, block: Tensor) -> Tensor:
    """Columns `block` (batch, K) of `field` (1 or batch, rows, N)."""
    return field.expand(block.shape[0], -1, -1).gather(-1, block.unsqueeze(1).expand(-1, field.shape[1], -1))


def _put(field: Tensor, block: Tensor, part: Tensor) -> Tensor:
    return field.scatter(-1, block.unsqueeze(1).expand_as(part), part.to(field.dtype))


def _kernels(A: Tensor, B: Tensor | None, y: Tensor, *others: Scalar) -> ModuleType | None:
    """The kernels that can take these inputs, if any."""
    tensors = [value for value in (A, B, y, *others) if isinstance(value, Tensor)]
    if is_watched() or (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
        return None
    if any(torch.finfo(tensor.dtype).bits < 32 for tensor in tensors):
        return None
    kernels = _device_kernels(A.device)
    return kernels if kernels and kernels.takes(A, B, y) else None


@cache
def _device_kernels(device: torch.device) -> ModuleType | None:
    if device.type == "cpu":
        return import_module("unfold.kernels.sequential_cpu")
    nvidia = device.type == "cuda" and not torch.version.hip  # the kernels set a limit on registers that ROCm lacks
    if nvidia and find_spec("triton") and torch.cuda.get_device_capability(device) >= (8, 0):
        kernels = import_module("unfold.kernels.sequential_gpu")
        return kernels if kernels.can_launch(device) else None
    return None


@lru_cache(maxsize=1024)
def _constant(values: float | tuple, device: torch.device, dtype: torch.dtype = torch.float64) -> Tensor:
    """Kept, because a copy to the GPU would make every iteration wait for the one before it."""
    return torch.tensor(values, dtype=dtype, device=device)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)
