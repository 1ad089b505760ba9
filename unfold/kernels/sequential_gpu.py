"""Sequential updates on the GPU: one Triton program per vector, which holds C^-1 in registers throughout.

The linear stage is always in double precision. The denoiser and the crossover run in the precision of the data, as in
parallel VAMPire: their rounding only moves a site a little, and the linear stage then follows that site exactly.

Products with C^-1 sum over its rows. Triton spreads a row over threads, so such a sum stays almost within each thread.
"""

# Triton gives annotations a meaning of its own, so the kernels have only its constexpr.
# mypy: allow-untyped-defs

from subprocess import CalledProcessError

import torch
import triton
import triton.language as tl
from torch import Tensor

from unfold.algebra import in_double
from unfold.kernels import sequential
from unfold.kernels.sequential import Linear, RuleArrays, Sites
from unfold.priors import Posterior

MAX_ROWS = MAX_FACTORISED_ROWS = 128  # a larger C^-1 does not fit the registers of a multiprocessor
REGISTERS = {64: 168}  # per thread, by width: a pass mostly waits, so six programs per multiprocessor beat four

VAMPIRE, KEEP, BOUNDED = map(tl.constexpr, (sequential.VAMPIRE, sequential.KEEP, sequential.BOUNDED))
EPSILON = tl.constexpr(torch.finfo(torch.float64).eps)
VAR_FLOOR, REACH = tl.constexpr(sequential.VAR_FLOOR), tl.constexpr(sequential.REACH)
LEAST_RATIO, NEGATIVE_WEIGHT = tl.constexpr(sequential.LEAST_RATIO), tl.constexpr(sequential.NEGATIVE_WEIGHT)
TABLE_LOW, TABLE_HIGH = map(tl.constexpr, sequential.TABLE_RANGE)
LAST_KNOT = tl.constexpr(sequential.TABLE_SIZE - 1)


def can_launch(device: torch.device) -> bool:
    """Triton builds its launcher at first use, and so needs a C compiler, Python's headers and a folder to write."""
    try:
        with torch.cuda.device(device):
            _nothing[(1,)]()
    except (RuntimeError, OSError, AssertionError, CalledProcessError):  # the assertion is for a missing libcuda
        return False
    return True


def factorise(A: Tensor, noise_var: Tensor, sites: Sites, linear: Linear) -> None:
    """Fill `linear`, whose residual holds y."""
    with torch.cuda.device_of(A):
        _factorise[(len(noise_var),)](A, noise_var, *sites, linear.inverse, linear.residual, **_sizes(A))
    _measure(A, linear)


def update(
    A: Tensor, order: Tensor, rule: RuleArrays, start: Tensor, posterior: Posterior, sites: Sites, linear: Linear
) -> None:
    """Update `posterior`, `sites` and `linear` in place, from C^-1 = `start`."""
    tracked = linear.s if order.shape[1] == 1 else None
    sizes = _sizes(A)
    registers = REGISTERS.get(sizes["WIDTH"]) if tracked is None else None
    dtype = posterior.mean.dtype  # a conversion inside the kernel would be repeated for each coordinate
    rule = rule._replace(gains=rule.gains.to(dtype), components=rule.components.to(dtype), table=rule.table.to(dtype))
    with torch.cuda.device_of(A):
        _update[(len(order),)](
            A, order, *rule, start, *posterior, *sites, linear.inverse, linear.residual, tracked,
            T=order.shape[1], K=len(rule.components), maxnreg=registers, **sizes,
        )  # fmt: skip
    if tracked is None:
        _measure(A, linear)


def _measure(A: Tensor, linear: Linear) -> None:
    """Every s_j from scratch."""
    if linear.s is not None:
        A = in_double(A)
        torch.sum((linear.inverse @ A).mul_(A), 1, keepdim=True, out=linear.s)


def _sizes(A: Tensor) -> dict[str, int]:
    """The fewest warps that hold the padded C^-1, at 64 entries per thread."""
    matrices, M, N = A.shape
    width = max(16, triton.next_power_of_2(M))
    return {"A_stride": M * N * (matrices > 1), "M": M, "N": N, "WIDTH": width, "num_warps": max(1, width**2 // 2048)}


@triton.jit
def _nothing():
    pass


@triton.jit
def _factorise(
    A, noise_var, site_mean, site_var, inverse, residual,
    A_stride, M: tl.constexpr, N: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    vector, rows = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    A += vector * A_stride
    diagonal = rows[:, None] == rows[None, :]

    matrix, power = tl.zeros((WIDTH, WIDTH), tl.float64), tl.zeros((WIDTH,), tl.float64)
    error = tl.load(residual + vector * M + rows, rows < M, 0.0)
    a = _column(A, 0, rows, M, N).to(tl.float64)
    for j in range(N):
        following = _column(A, tl.minimum(j + 1, N - 1), rows, M, N)
        scaled = tl.load(site_var + vector * N + j) * a
        matrix += a[:, None] * scaled[None, :]
        power += a * scaled
        error -= tl.load(site_mean + vector * N + j) * a
        a = following.to(tl.float64)
    rounding = 4 * EPSILON * (power + tl.sum(power) / M)  # the floor of `gaussian.covariance_factor`
    noise = tl.maximum(tl.maximum(tl.load(noise_var + vector), rounding), 1e-30)
    matrix += tl.where(diagonal, noise[None, :], 0.0)

    for k in range(M):  # symmetric Gauss-Jordan elimination, which leaves -C^-1
        row = tl.sum(tl.where(rows[:, None] == k, matrix, 0.0), 0)
        pivot = tl.sum(tl.where(rows == k, row, 0.0))
        pivot = tl.where(pivot > 0, pivot, float("nan"))  # as where Cholesky's factorisation fails
        row = tl.where(rows == k, -1.0, row)
        crossed = (rows[:, None] == k) | (rows[None, :] == k)
        matrix = tl.where(crossed, 0.0, matrix) - row[:, None] * (row / pivot)[None, :]

    places, inside = _square(vector, rows, M)
    tl.store(inverse + places, -matrix, inside)
    tl.store(residual + vector * M + rows, error, rows < M)


@triton.jit
def _update(
    A, order, KIND: tl.constexpr, gains, scale, components, table, log_odds_shift, start,
    x, x_var, active, site_mean, site_var, inverse, residual, tracked,
    A_stride, M: tl.constexpr, N: tl.constexpr, WIDTH: tl.constexpr, T: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = x.dtype.element_ty
    vector, rows = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    A += vector * A_stride
    order += vector * T
    unit, per_unit, prior_log_odds = tl.load(scale), tl.load(scale + 1), tl.load(scale + 2).to(dtype)
    temperature, ceiling = tl.load(gains), tl.load(scale + 3).to(dtype)

    places, inside = _square(vector, rows, M)
    matrix = tl.load(start + places, inside, 0.0)
    error = tl.load(residual + vector * M + rows, rows < M, 0.0)
    j = tl.load(order)
    a = _column(A, j, rows, M, N).to(tl.float64)
    for t in range(T):
        here = vector * N + j
        mean, var = tl.load(site_mean + here), tl.load(site_var + here)
        log_odds = prior_log_odds + tl.load(log_odds_shift + here).to(dtype)
        j = tl.load(order + tl.minimum(t + 1, T - 1))
        following = _column(A, j, rows, M, N)  # on its way while this coordinate is updated

        u = tl.sum(tl.sum(tl.reshape(matrix * a[:, None], (4, WIDTH // 4, WIDTH)), 1), 0)  # four sums at once
        s, q = tl.split(tl.sum(tl.join(u * a, u * error), 0))
        old_mean, old_var = (mean * per_unit).to(dtype), (var * per_unit * per_unit).to(dtype)
        error_var = 1 / ((s * unit * unit).to(dtype) + 1e-20)  # a zero column must not divide by zero
        r = old_mean + (q * unit).to(dtype) * error_var  # (10)
        r_var = temperature * tl.maximum((1 - var * s).to(dtype) * error_var, old_var * EPSILON)
        estimate, estimate_var, probability = _denoise(r, r_var, log_odds, components, K)
        new_mean, new_var = _crossover(estimate, estimate_var, r, r_var, old_mean, old_var, gains, table, ceiling, KIND)
        new_mean, new_var = new_mean * unit, new_var * unit * unit

        weight = (new_var - var) / (1 + (new_var - var) * s)
        error -= (new_mean - mean) * a  # (15)
        matrix -= u[:, None] * (weight * u)[None, :]  # (16)
        if tracked is not None:
            _track(A, u, weight, tracked + vector * N, rows, M, N)
        tl.store(x + here, estimate * unit)
        tl.store(x_var + here, estimate_var * unit * unit)
        tl.store(active + here, probability)
        tl.store(site_mean + here, new_mean)
        tl.store(site_var + here, new_var)
        a = following.to(tl.float64)  # only now, as converting waits for the load
    tl.store(inverse + places, matrix, inside)
    tl.store(residual + vector * M + rows, error, rows < M)


@triton.jit
def _denoise(r, r_var, log_odds, components, K: tl.constexpr):
    """`Prior.denoise`. The evidence of the components so far, over that of zero, is `mass` exp(`top`)."""
    precision = 1 / r_var
    top, mean, var = _component(r, r_var, precision, components)
    mass = tl.full((), 1, r.dtype)
    for k in tl.static_range(1, K):
        log_ratio, next_mean, next_var = _component(r, r_var, precision, components + 3 * k)
        lesser = tl.exp(-tl.abs(log_ratio - top))
        rest, share = tl.where(log_ratio > top, mass * lesser, mass), tl.where(log_ratio > top, 1.0, lesser)
        top, mass = tl.maximum(top, log_ratio), rest + share
        rest, share = rest / mass, share / mass
        var = rest * var + share * (next_var + rest * (next_mean - mean) * (next_mean - mean))
        mean = rest * mean + share * next_mean
    odds = mass * tl.exp(tl.minimum(tl.maximum(log_odds + top, -40.0), 40.0))
    idle = 1 / (1 + odds)
    active = odds * idle
    return active * mean, active * (var + idle * mean * mean), active


@triton.jit
def _component(r, r_var, precision, component):
    """The log-ratio of one Gaussian's evidence over that of zero, and its posterior mean and variance."""
    log_weight, mean = tl.load(component), tl.load(component + 1)
    var = tl.load(component + 2)
    offset, total_precision = r - mean, 1 / (r_var + var)
    misfit = offset * offset * total_precision + tl.log(1 + var * precision)
    gain = var * total_precision
    return log_weight + 0.5 * (r * r * precision - misfit), mean + gain * offset, gain * r_var


@triton.jit
def _crossover(x, x_var, r, r_var, old_mean, old_var, gains, table, ceiling, KIND: tl.constexpr):
    """`Crossover.forward`."""
    push_gain, var_gain = tl.load(gains + 1), tl.load(gains + 2)
    spread, keep_mean = tl.load(gains + 3), tl.load(gains + 4)
    var_step = tl.load(gains + 5)
    unfloored, x_var, away = x_var, tl.maximum(x_var, VAR_FLOOR), push_gain * (x - r)
    if KIND == BOUNDED:
        gap, least = 1 - unfloored / r_var, LEAST_RATIO * _look_up(r_var, table) * r_var
        gap = tl.maximum(tl.maximum(gap, -NEGATIVE_WEIGHT * spread * gap), unfloored / ceiling)
        var = tl.minimum(tl.maximum(tl.maximum(unfloored / gap, least), VAR_FLOOR), ceiling)
        var /= tl.maximum(tl.abs(var / r_var * (x - r)) / tl.sqrt(ceiling * REACH * REACH + x * x), 1.0)
        mean, var = x + var / r_var * away, var_gain * var
    elif KIND == VAMPIRE:
        push = _look_up(r_var, table) * away
        mean, var = x + push, var_gain * x_var + spread * push * push
    elif KIND == KEEP:
        gap = r_var - x_var
        ratio = x_var / tl.maximum(gap, 2.0**-26 * r_var)
        mean, var = tl.where(gap > 0, x + ratio * away, old_mean), tl.where(gap > 0, var_gain * ratio * r_var, old_var)
    else:
        share, width = x_var / r_var, 0.02 * spread
        ratio = share / tl.sqrt((1 - share) * (1 - share) + width * width)
        mean, var = x + ratio * away, var_gain * ratio * r_var
    if var_step != 1:
        var = old_var * tl.exp(var_step * tl.log(var / old_var))
    return mean + keep_mean * (old_mean - mean), var


@triton.jit
def _look_up(r_var, table):
    """`VampireCrossover.factor`."""
    place = (tl.log(r_var) - TABLE_LOW) * LAST_KNOT / (TABLE_HIGH - TABLE_LOW)
    place = tl.minimum(tl.where(place > 0, place, 0.0), LAST_KNOT)
    knot = tl.minimum(place.to(tl.int32), LAST_KNOT - 1)
    left, right = tl.load(table + knot), tl.load(table + knot + 1)
    return tl.exp(left + (place - knot) * (right - left))


@triton.jit
def _track(A, u, weight, s, rows, M: tl.constexpr, N: tl.constexpr):
    """Follow C^-1 -= weight u u^T in every s_j."""
    for first in range(0, N, 32):
        columns = first + tl.arange(0, 32)
        block = tl.load(A + rows[:, None] * N + columns[None, :], (rows[:, None] < M) & (columns[None, :] < N), 0.0)
        overlap = tl.sum(block * u[:, None], 0)
        tl.store(s + columns, tl.load(s + columns, columns < N) - weight * overlap * overlap, columns < N)


@triton.jit
def _square(vector, rows, M: tl.constexpr):
    """Where a vector's M x M matrix lies, and which entries of the padded square belong to it."""
    return vector * M * M + (rows[:, None] * M + rows[None, :]), (rows[:, None] < M) & (rows[None, :] < M)


@triton.jit
def _column(A, j, rows, M: tl.constexpr, N: tl.constexpr):
    return tl.load(A + j + rows * N, rows < M, 0.0)
