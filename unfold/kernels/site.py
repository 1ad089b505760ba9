"""One coordinate's denoiser and crossover, for sequential updates on the CPU."""

import math
from typing import Any

import numpy as np

from unfold.kernels.rows import Array, inlined
from unfold.kernels.sequential import (
    BOUNDED,
    KEEP,
    LEAST_RATIO,
    NEGATIVE_WEIGHT,
    REACH,
    TABLE_RANGE,
    TABLE_SIZE,
    VAMPIRE,
    VAR_FLOOR,
)

EPSILON = float(np.finfo(np.float64).eps)


@inlined
def update(s: float, q: float, rule: Any, posterior: Any, sites: Any, vector: int, j: int) -> tuple[float, float]:
    """Store a coordinate's posterior and site, and return by how much the site's mean and variance changed."""
    here, (unit, per_unit, log_odds, _) = (vector, 0, j), rule.scale
    mean, var = sites.mean[here], sites.var[here]
    old_mean, old_var = mean * per_unit, var * per_unit**2
    error_var = 1 / (s * unit**2 + 1e-100)  # a zero column must not divide by zero
    r = old_mean + q * unit * error_var  # (10)
    r_var = rule.gains[0] * max(error_var - old_var, EPSILON * old_var)
    factor = _look_up(r_var, rule.table) if len(rule.table) > 1 else 0.0  # early, to overlap with the denoiser
    x, x_var, active = _denoise(r, r_var, log_odds + rule.log_odds_shift[here], rule.components)
    new_mean, new_var = _crossover(x, x_var, r, r_var, old_mean, old_var, factor, rule)
    posterior.mean[here], posterior.var[here], posterior.active[here] = x * unit, x_var * unit**2, active
    sites.mean[here], sites.var[here] = new_mean * unit, new_var * unit**2
    return new_mean * unit - mean, new_var * unit**2 - var


@inlined
def _look_up(r_var: float, table: Array) -> float:
    """The factor of `VampireCrossover`."""
    low, high = TABLE_RANGE
    place = (math.log(r_var) - low) * ((TABLE_SIZE - 1) / (high - low))
    place = min(place, TABLE_SIZE - 1.0) if place > 0 else 0.0
    knot = min(int(place), TABLE_SIZE - 2)
    return math.exp(table[knot] + (place - knot) * (table[knot + 1] - table[knot]))


@inlined
def _denoise(r: float, r_var: float, log_odds: float, components: Array) -> tuple[float, float, float]:
    """`Prior.denoise`. The evidence of the components so far, over that of zero, is `mass` exp(`top`)."""
    top, mean, var = _component(r, r_var, components[0])
    mass = 1.0
    for k in range(1, len(components)):
        log_ratio, next_mean, next_var = _component(r, r_var, components[k])
        lesser = math.exp(-min(abs(log_ratio - top), 100.0))
        rest, share = (mass * lesser, 1.0) if log_ratio > top else (mass, lesser)
        top, mass = max(top, log_ratio), rest + share
        rest, share = rest / mass, share / mass
        var = rest * var + share * (next_var + rest * (next_mean - mean) ** 2)
        mean = rest * mean + share * next_mean
    odds = mass * math.exp(min(max(log_odds + top, -40.0), 40.0))
    idle = 1 / (1 + odds)
    active = odds * idle
    return active * mean, active * (var + idle * mean**2), active


@inlined
def _component(r: float, r_var: float, component: Array) -> tuple[float, float, float]:
    """The log-ratio of one Gaussian's evidence over that of zero, and its posterior mean and variance."""
    log_weight, mean, var = component[0], component[1], component[2]
    if var == 0:
        return log_weight + mean * (r - mean / 2) * (1 / r_var), mean, 0.0
    offset, total_var = r - mean, r_var + var
    misfit, gain = offset**2 / total_var + math.log(total_var / r_var), var / total_var
    return log_weight + (r**2 / r_var - misfit) / 2, mean + gain * offset, gain * r_var


@inlined
def _crossover(
    x: float, x_var: float, r: float, r_var: float, old_mean: float, old_var: float, factor: float, rule: Any
) -> tuple[float, float]:
    """`Crossover.forward`."""
    _, push_gain, var_gain, spread, keep_mean, var_step = rule.gains
    unfloored, x_var, away = x_var, max(x_var, VAR_FLOOR), push_gain * (x - r)
    if rule.kind == BOUNDED:
        ceiling, gap = rule.scale[3], 1 - unfloored / r_var
        gap = max(gap, -NEGATIVE_WEIGHT * spread * gap, unfloored / ceiling)
        var = min(max(unfloored / gap, LEAST_RATIO * factor * r_var, VAR_FLOOR), ceiling)
        var /= max(abs(var / r_var * (x - r)) / math.sqrt(REACH**2 * ceiling + x**2), 1.0)
        mean, var = x + var / r_var * away, var_gain * var
    elif rule.kind == VAMPIRE:
        push = factor * away
        mean, var = x + push, var_gain * x_var + spread * push**2
    elif rule.kind == KEEP:
        gap = r_var - x_var
        ratio = x_var / max(gap, math.sqrt(EPSILON) * r_var)
        mean, var = (x + ratio * away, var_gain * ratio * r_var) if gap > 0 else (old_mean, old_var)
    else:
        share = x_var / r_var
        ratio = share / math.sqrt((1 - share) ** 2 + (0.02 * spread) ** 2)
        mean, var = x + ratio * away, var_gain * ratio * r_var
    if var_step != 1:
        var = old_var * (var / old_var) ** var_step
    return mean + keep_mean * (old_mean - mean), var
