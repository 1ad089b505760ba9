"""One coordinate's denoiser and crossover, for sequential updates on the CPU."""

import math
from typing import Any

from unfold.formulas import sites as formulas
from unfold.formulas.sites import TABLE_SIZE, Denoised, component, crossover, merged, site_mean, sparse, table_place
from unfold.kernels.floats import abs2, inline, on_floats
from unfold.kernels.rows import Array
from unfold.kernels.sequential import EPSILON, LEAST_GAP, RuleGains

on_floats(formulas)


@inline
def update(error_var: float, steps: Array, L: int, rule: Any, posterior: Any, sites: Any, vector: int, j: int) -> float:
    """Store a coordinate's posterior and site, and return by how much the site's variance changed.

    `steps[0]` brings each snapshot's r less the site's mean, and takes back by how much that mean changed.
    """
    (unit, per_unit, log_odds, ceiling), g = rule.scale, rule.gains
    gains, here, (r, means) = RuleGains(g[0], g[1], g[2], g[3], g[4], g[5]), (vector, 0, j), (steps[0], steps[1])
    old_var = sites.var[here] * per_unit**2
    r_var = gains.temperature * max(error_var * per_unit**2 - old_var, EPSILON * old_var)
    factor = _look_up(r_var, rule.table) if len(rule.table) > 1 else 0.0  # early, to overlap with the denoiser

    log_odds, mass, energy, var = log_odds + rule.log_odds_shift[here], 1.0, 0.0, 0.0
    for n in range(L):
        r[n] = (sites.mean[vector, n, j] + r[n]) * per_unit  # (10)
        mixture = _component(r[n], r_var, rule.components[0])
        for k in range(1, len(rule.components)):
            mixture = merged(mixture, _component(r[n], r_var, rule.components[k]))
        log_odds += mixture.top + (math.log(mass) if n else 0.0)
        mass, means[n], energy, var = mixture.mass, mixture.mean, energy + abs2(mixture.mean), var + mixture.var
    active, x_var = sparse(log_odds, mass, energy / L, var / L)

    step_energy = 0.0
    for n in range(L):
        step_energy += abs2(active * means[n] - r[n])
    seen = Denoised(x_var, r_var, active**2 * energy / L, step_energy / L, factor)
    push, keep, new_var = crossover(rule.kind, seen, old_var, gains, 1.0, ceiling, LEAST_GAP)
    for n in range(L):
        x, old_mean = active * means[n], sites.mean[vector, n, j]
        mean = site_mean(x, r[n], old_mean * per_unit, push, keep) * unit
        posterior.mean[vector, n, j], sites.mean[vector, n, j], r[n] = x * unit, mean, mean - old_mean
    change = new_var * unit**2 - sites.var[here]
    posterior.var[here], posterior.active[here], sites.var[here] = x_var * unit**2, active, new_var * unit**2
    return change


@inline
def _component(r: Any, r_var: float, values: Array) -> Any:
    return component(r, r_var, values[0].real, values[1], values[2].real, values.itemsize / 16)


@inline
def _look_up(r_var: float, table: Array) -> float:
    place = table_place(r_var)
    knot = min(int(place), TABLE_SIZE - 2)
    return math.exp(table[knot] + (place - knot) * (table[knot + 1] - table[knot]))
