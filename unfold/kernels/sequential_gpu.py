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
from unfold.formulas import sites as site_formulas
from unfold.kernels import sequential
from unfold.kernels.sequential import Linear, RuleArrays, RuleGains, Sites
from unfold.kernels.triton_formulas import on_triton
from unfold.priors import Posterior

MAX_FACTORISED_ROWS = 128  # a larger C^-1 does not fit the registers of a multiprocessor
REGISTERS = {64: 168}  # per thread, by width: a pass mostly waits, so six programs per multiprocessor beat four

EPSILON, LEAST_GAP = tl.constexpr(sequential.EPSILON), tl.constexpr(sequential.LEAST_GAP)
formulas = on_triton(site_formulas)


def can_launch(device: torch.device) -> bool:
    """Triton builds its launcher at first use, and so needs a C compiler, Python's headers and a folder to write."""
    try:
        with torch.cuda.device(device):
            _nothing[(1,)]()
    except (RuntimeError, OSError, AssertionError, CalledProcessError):  # the assertion is for a missing libcuda
        return False
    return True


def takes(A: Tensor, B: Tensor | None, y: Tensor) -> bool:
    return A.shape[1] <= MAX_FACTORISED_ROWS and B is None and y.shape[1] == 1 and not y.is_complex()


def factorise(A: Tensor, noise_var: Tensor, sites: Sites, linear: Linear) -> bool:
    """Fill `linear`, whose residual holds y."""
    with torch.cuda.device_of(A):
        _factorise[(len(noise_var),)](A, noise_var, *sites, linear.inverse, linear.residual, **_sizes(A))
    _measure(A, linear)
    return True


def update(
    A: Tensor, B: None, order: Tensor, rule: RuleArrays, start: Tensor,
    posterior: Posterior, sites: Sites, linear: Linear,
) -> bool:  # fmt: skip
    """Update `posterior`, `sites` and `linear` in place, from C^-1 = `start`."""
    tracked = linear.s if order.shape[1] == 1 else None
    sizes = _sizes(A)
    registers = REGISTERS.get(sizes["WIDTH"]) if tracked is None else None
    dtype = posterior.mean.dtype  # a conversion inside the kernel would be repeated for each coordinate
    rule = rule._replace(gains=rule.gains.to(dtype), components=rule.components.to(dtype), table=rule.table.to(dtype))
    with torch.cuda.device_of(A):
        _update[(len(order),)](
            A, order, *rule, start, *posterior, *sites, linear.inverse, linear.residual, tracked,
            T=order.shape[1], K=len(rule.components), TABLE=len(rule.table), maxnreg=registers, **sizes,
        )  # fmt: skip
    if tracked is None:
        _measure(A, linear)
    return True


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
    TABLE: tl.constexpr,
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
        factor = _look_up(r_var, table, TABLE) if TABLE > 1 else 0.0
        seen = formulas.Denoised(estimate_var, r_var, estimate * estimate, (estimate - r) * (estimate - r), factor)
        push, keep, new_var = formulas.crossover(KIND, seen, old_var, _gains(gains), 1.0, ceiling, LEAST_GAP)
        new_mean = formulas.site_mean(estimate, r, old_mean, push, keep)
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
    mixture = _component(r, r_var, components)
    for k in tl.static_range(1, K):
        mixture = formulas.merged(mixture, _component(r, r_var, components + 3 * k))
    active, var = formulas.sparse(log_odds + mixture.top, mixture.mass, mixture.mean * mixture.mean, mixture.var)
    return active * mixture.mean, var, active


@triton.jit
def _component(r, r_var, values):
    return formulas.component(r, r_var, tl.load(values), tl.load(values + 1), tl.load(values + 2), 0.5)


@triton.jit
def _gains(at):
    return RuleGains(tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4), tl.load(at + 5))


@triton.jit
def _look_up(r_var, table, SIZE: tl.constexpr):
    place = formulas.table_place(r_var)
    knot = tl.minimum(place.to(tl.int32), SIZE - 2)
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
