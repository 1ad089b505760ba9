"""Literal float64 reference for VAMP, EP, VAMPire and sequential VAMPire.

Equation numbers follow Sippel and Fischer, "VAMP with Individual Variances and
Sequential Processing for Compressed Sensing". The model is y = A x + n with
Pr{x_j = +1} = Pr{x_j = -1} = rho / 2. Every solver takes one vector y and returns
the posterior mean m_s after each outer iteration, shape (iterations, N).
"""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Schedule = Literal["natural", "ascending", "descending"]

POSTERIOR_CLIP = (1e-8, 1e8)  # sigma_s^2
VARIANCE_CLIP = (1e-12, 1e12)  # all other variances

# The trapezoidal rule converges exponentially for this smooth, decaying integrand.
_NODES = np.linspace(-12.0, 12.0, 961)
_WEIGHTS = np.exp(-0.5 * _NODES**2) * (_NODES[1] - _NODES[0]) / np.sqrt(2 * np.pi)


def denoise(r: Array, tau: Array, rho: float) -> tuple[Array, Array]:
    """Posterior mean (6) and variance (12) of x given r = x + N(0, tau)."""
    plus = np.log(rho / 2 / (1 - rho)) + (r - 0.5) / tau
    minus = np.log(rho / 2 / (1 - rho)) - (r + 0.5) / tau
    top = np.maximum(np.maximum(plus, minus), 0.0)
    p, z, n = np.exp(plus - top), np.exp(-top), np.exp(minus - top)
    total = p + z + n
    return (p - n) / total, (z * (p + n) + 4 * p * n) / total**2


def mmse(tau: Array, rho: float) -> Array:
    """Posterior variance averaged over r = x + N(0, tau) (Algorithm 1, line 13)."""
    tau = np.asarray(tau)[..., None]
    noise = np.sqrt(tau) * _NODES
    at_zero, at_one = denoise(noise, tau, rho)[1], denoise(1 + noise, tau, rho)[1]
    return ((1 - rho) * at_zero + rho * at_one) @ _WEIGHTS


def lmmse(y: Array, A: Array, noise_var: float, x: Array, v: Array) -> tuple[Array, Array]:
    """Mean (5) and N x N covariance (11) under the Gaussian prior N(x, diag(v))."""
    inverse = np.linalg.inv(A.T @ A + noise_var * np.diag(1 / v))
    return x + inverse @ (A.T @ (y - A @ x)), noise_var * inverse


def cavity(m_c: Array, var_c: Array, x: Array, v: Array) -> tuple[Array, Array]:
    """Crossover (10) from the linear estimator to the denoiser."""
    tau = 1 / np.clip(1 / var_c - 1 / v, *VARIANCE_CLIP)
    return tau * (m_c / var_c - x / v), tau


def ep_crossover(m: Array, var: Array, r: Array, tau: Array, x_old: Array, v_old: Array) -> tuple[Array, Array]:
    """Crossover (9). A site whose new precision is not positive keeps its old value."""
    var = np.clip(var, *POSTERIOR_CLIP)
    precision = 1 / var - 1 / tau
    valid = precision > 0
    v = 1 / np.clip(precision, *VARIANCE_CLIP)
    return np.where(valid, v * (m / var - r / tau), x_old), np.where(valid, v, v_old)


def vampire_crossover(m: Array, var: Array, r: Array, tau: Array, rho: float) -> tuple[Array, Array]:
    """Crossover (13), (14). Since mmse(tau) < tau, the variance is always positive."""
    mse = np.clip(mmse(tau, rho), *VARIANCE_CLIP)
    v = np.clip(var, *POSTERIOR_CLIP) + (mse / (tau - mse) * (m - r)) ** 2
    return (m / mse - r / tau) / (1 / mse - 1 / tau), np.clip(v, *VARIANCE_CLIP)


def rank_one_update(
    m_c: Array, phi: Array, j: int, x_old: float, v_old: float, x_new: float, v_new: float
) -> tuple[Array, Array]:
    """Mean (15) and covariance (16) after site j changes."""
    dv, dx = v_old - v_new, v_old * x_new - v_new * x_old
    column, denominator = phi[:, j], v_new * v_old + dv * phi[j, j]
    return (
        m_c + (dx - dv * m_c[j]) / denominator * column,
        phi - dv / denominator * np.outer(column, column),
    )


def _parallel(y: Array, A: Array, noise_var: float, rho: float, iterations: int, kind: str) -> Array:
    n = A.shape[1]
    x, v = np.zeros(n), np.full(n, rho)
    estimates = np.empty((iterations, n))
    for t in range(iterations):
        m_c, phi = lmmse(y, A, noise_var, x, v)
        var_c = np.full(n, np.trace(phi) / n) if kind == "vamp" else np.diag(phi)  # (7), (11)
        r, tau = cavity(m_c, var_c, x, v)
        m, var = denoise(r, tau, rho)
        if kind == "vampire":
            x, v = vampire_crossover(m, var, r, tau, rho)
        else:
            var = np.full(n, var.mean()) if kind == "vamp" else var  # (8), (12)
            x, v = ep_crossover(m, var, r, tau, x, v)
        estimates[t] = m
    return estimates


def vamp(y: Array, A: Array, noise_var: float, rho: float, iterations: int) -> Array:
    """VAMP with average variances, (5)-(10)."""
    return _parallel(y, A, noise_var, rho, iterations, "vamp")


def ep(y: Array, A: Array, noise_var: float, rho: float, iterations: int) -> Array:
    """VAMP with plain individual variances (parallel, undamped EP), (9)-(12)."""
    return _parallel(y, A, noise_var, rho, iterations, "ep")


def vampire(y: Array, A: Array, noise_var: float, rho: float, iterations: int) -> Array:
    """Parallel VAMPire, (10)-(14)."""
    return _parallel(y, A, noise_var, rho, iterations, "vampire")


def sequential_vampire(
    y: Array, A: Array, noise_var: float, rho: float, iterations: int, schedule: Schedule = "ascending"
) -> Array:
    """Algorithm 1 with T = N. The order is fixed from diag(Phi_c) before each pass."""
    sign = {"natural": 0.0, "ascending": 1.0, "descending": -1.0}[schedule]
    n = A.shape[1]
    x, v = np.zeros(n), np.full(n, rho)
    m_c, phi = lmmse(y, A, noise_var, x, v)
    estimates = np.empty((iterations, n))
    for t in range(iterations):
        for j in np.argsort(sign * np.diag(phi), kind="stable"):
            r, tau = cavity(m_c[j], phi[j, j], x[j], v[j])
            m, var = denoise(r, tau, rho)
            x_new, v_new = vampire_crossover(m, var, r, tau, rho)
            m_c, phi = rank_one_update(m_c, phi, j, x[j], v[j], x_new, v_new)
            x[j], v[j], estimates[t, j] = x_new, v_new, m
    return estimates


def quantize(m: Array, sparsity: int) -> Array:
    """Keep the signs of the largest `sparsity` magnitudes along the last axis."""
    keep = np.argsort(-np.abs(m), axis=-1, kind="stable")[..., :sparsity]
    symbols = np.zeros_like(m)
    np.put_along_axis(symbols, keep, np.sign(np.take_along_axis(m, keep, -1)), -1)
    return symbols
