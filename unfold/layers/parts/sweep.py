"""Sequential updates of the linear stage, in plain torch: the definition that the fused kernels are tested against.

The paper's rank-one updates (15), (16) are applied to C^-1, which is M x M, and always in double precision: single
precision fails from about 50 dB on. Coordinates go in blocks, so that a large C^-1 is touched once per block.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from unfold.algebra import abs2, in_double, product
from unfold.layers.parts import gaussian
from unfold.layers.parts.crossovers import Crossover, SiteGains, Sites
from unfold.priors import Posterior

BLOCK = 20


class Linear(NamedTuple):
    """The linear stage for the current sites."""

    inverse: Tensor  # C^-1, (batch, M, M)
    residual: Tensor  # y - A site_mean, (batch, snapshots, M)
    s: Tensor | None  # a_j^H C^-1 a_j, (batch, 1, N), if the schedule needs the variances


class Rule(NamedTuple):
    """How one coordinate is updated."""

    crossover: Crossover
    gains: SiteGains
    log_odds_shift: Tensor  # (batch, 1, N)


def factorise(A: Tensor, y: Tensor, noise_var: Tensor, sites: Sites, with_s: bool) -> Linear:
    """The linear stage from scratch: lines 2 and 3 of Algorithm 1."""
    A = in_double(A)
    factor = gaussian.covariance_factor(A, in_double(sites.var), in_double(noise_var))
    root = gaussian.whiten(factor, torch.eye(A.shape[1], dtype=A.dtype, device=A.device).expand_as(factor))
    s = abs2(root @ A).sum(1, keepdim=True) if with_s else None
    return Linear(root.mH @ root, in_double(y) - product(A, in_double(sites.mean)), s)


def sweep(
    A: Tensor, B: Tensor | None, order: Tensor, rule: Rule, posterior: Posterior, sites: Sites, linear: Linear
) -> tuple[Posterior, Sites, Linear]:
    """Lines 7 to 19 of Algorithm 1, for the distinct coordinates in `order` (batch, T). B is (1, N, M) or A^H."""
    for block in order.split(BLOCK, -1):
        old = Sites(*(in_double(_take(field, block)) for field in sites))
        columns = in_double(_take(A, block))
        probes = columns if B is None else torch.cat([columns, in_double(_take(B.mH, block))], -1)
        solved = linear.inverse @ probes
        gram = probes.mH @ solved
        block_rule = rule._replace(log_odds_shift=_take(rule.log_odds_shift, block))
        block_posterior, new, weights, mixing = _sweep_block(gram, linear.residual @ solved.conj(), old, block_rule)

        # Update j takes weights_j u_j u_j^H off C^-1, where u_j is C^-1 a_j after the updates before it.
        solved = solved[..., : block.shape[1]]
        solved = torch.linalg.solve_triangular(mixing, solved, upper=True, left=False, unitriangular=True)
        correction = weights * solved.mH
        s = linear.s
        if s is not None:
            s = s - ((solved.mT @ in_double(A).conj()) * (correction @ in_double(A))).real.sum(1, keepdim=True)
        linear = Linear(linear.inverse - solved @ correction, linear.residual - (new.mean - old.mean) @ columns.mT, s)
        posterior = Posterior(*(_put(field, block, part) for field, part in zip(posterior, block_posterior)))
        sites = Sites(*(_put(field, block, part) for field, part in zip(sites, new)))
    return posterior, sites, linear


def _sweep_block(gram: Tensor, q: Tensor, old: Sites, rule: Rule) -> tuple[Posterior, Sites, Tensor, Tensor]:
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
