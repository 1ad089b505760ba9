"""Each untrained solver as one would write it in plain batched torch: real data, no checks, a fixed iteration count.

All take A (M, N), y (batch, M), the iterations and the noise variance. Those with a prior take Bernoulli-Gaussian 0.1.
"""

import math

import torch


def total(value):
    return value.sum(1, keepdim=True)


def posterior(r, tau):
    gain = 1 / (1 + tau)
    active = torch.sigmoid(math.log(1 / 9) + 0.5 * (r * r * gain / tau + torch.log(tau * gain)))
    mean = gain * r
    return active * mean, active * (gain * tau + (1 - active) * mean * mean)


def start(A, y):
    return y.new_zeros(len(y), A.shape[1]), y.new_ones(len(y), A.shape[1]), y.new_ones(len(y), 1)


def amp_sbl(A, y, iterations, noise_var):
    (x, prior, noise), v, columns, M = start(A, y), y, A.square().sum(0), len(A)
    c = noise + (1 / (columns + 1)).sum() / M
    for _ in range(iterations):
        gain = prior / (prior + c)
        x, var = gain * (x + v @ A), gain * c
        c, residual = noise + total(var) / M, y - x @ A.T
        v = residual + v * total(gain) / M
        prior, noise = x * x + var, (total(residual.square()) + total(var * columns)) / M
    return x


def save_sbl(A, y, iterations, noise_var):
    (x, prior, noise), residual, columns, rows = start(A, y), y.clone(), A.square().sum(0), A.T.contiguous()
    for _ in range(iterations):
        var = 1 / (columns / noise + 1 / prior)
        gain = var / noise
        for k, a in enumerate(rows):
            new = gain[:, k] * (residual @ a + columns[k] * x[:, k])
            residual.addr_(x[:, k] - new, a)
            x[:, k] = new
        prior, noise = x * x + var, (total(residual.square()) + total(var * columns)) / len(A)
    return x


def project(A, residual, prior, noise):
    factor = torch.linalg.cholesky_ex(
        (A * prior[:, None]) @ A.T + noise[..., None] * torch.eye(len(A), device=A.device)
    ).L
    white = torch.linalg.solve_triangular(factor, A, upper=False)
    q = torch.linalg.solve_triangular(factor, residual[..., None], upper=False).mT @ white
    return q[:, 0], white.square().sum(1)


def exact_sbl(A, y, iterations, mackay):
    x, prior, noise = start(A, y)
    for _ in range(iterations):
        q, s = project(A, y, prior, noise)
        x, share = prior * q, prior * s
        misfit = total((y - x @ A.T).square())
        if mackay:
            prior, noise = x * x / share + 1e-10, misfit / (len(A) - total(share))
        else:
            prior, noise = x * x + prior * (1 - share), (misfit + total(share) * noise) / len(A)
    return x


def rotate(A, y):
    U, s, V = torch.linalg.svd(A, full_matrices=False)
    return s[:, None] * V, y @ U, s * s


def uamp_sbl(A, y, iterations, noise_var):
    (x, alpha, noise), (Phi, z, lam) = start(A, y), rotate(A, y)
    x_var, shape, s = noise, 1e-3, 0
    for _ in range(iterations):
        p_var = x_var * lam
        gap = z - x @ Phi.T + p_var * s
        share = noise / (p_var + noise)
        noise = total((share * gap).square() + share * p_var) / len(A)
        s, r_var = gap / (p_var + noise), A.shape[1] / total(lam / (p_var + noise))
        gain = 1 / (1 + r_var * alpha)
        x, x_var = gain * (x + (r_var * s) @ Phi), r_var * gain.mean(1, keepdim=True)
        alpha = (2 * shape + 1) / (x * x + x_var)
        shape = 0.5 * (alpha.mean(1, keepdim=True).log() - alpha.log().mean(1, keepdim=True)).clamp_min(0).sqrt()
    return x


def vamp(A, y, iterations, noise_var):
    (p, _, v), (Phi, z, lam) = start(A, y), rotate(A, y)
    v = 0.1 * v
    for _ in range(iterations):
        d = 1 / (v * lam + noise_var)
        k = A.shape[1] / total(lam * d)
        r, tau = p + (k * d * (z - p @ Phi.T)) @ Phi, k - v
        x, var = posterior(r, tau)
        a = var.mean(1, keepdim=True) / tau
        p, v = (x - a * r) / (1 - a), tau * a / (1 - a)
    return x


def individual(A, y, iterations, noise_var, keep):
    p, v, noise = start(A, y)
    v = 0.1 * v
    for _ in range(iterations):
        q, s = project(A, y - p @ A.T, v, noise_var * noise)
        r, tau = p + q / s, (1 / s - v).clamp_min(1e-8)
        x, var = posterior(r, tau)
        if keep:
            ratio = var / (tau - var)
            p, v = torch.where(ratio > 0, x + ratio * (x - r), p), torch.where(ratio > 0, ratio * tau, v)
        else:  # a constant stands in for the table of the MMSE, which can only flatter this version
            p, v = x + 0.2 * (x - r), var + (0.2 * (x - r)).square()
    return x


def amp(A, y, iterations, noise_var):
    x, v = start(A, y)[0], y
    for _ in range(iterations):
        r = x + v @ A
        x = r.sign() * (r.abs() - 1.14 * v.norm(dim=1, keepdim=True) / len(A) ** 0.5).relu()
        v = y - x @ A.T + v * total(x != 0) / len(A)
    return x


def lasso(A, y, iterations, noise_var, momentum):
    step = 1 / torch.linalg.matrix_norm(A, 2).item() ** 2
    x = z = start(A, y)[0]
    t = 1
    for _ in range(iterations):
        new = torch.nn.functional.softshrink(z + step * ((y - z @ A.T) @ A), step * 1.2 * noise_var**0.5)
        t, last = 0.5 + (0.25 + t * t) ** 0.5, t
        x, z = new, new + (last - 1) / t * (new - x) if momentum else new
    return x


def omp(A, y, iterations, noise_var):
    D, residual, support = A / A.norm(dim=0), y, y.new_zeros(len(y), 0, dtype=torch.long)
    for _ in range(iterations):
        support = torch.cat([support, (residual @ D).abs().argmax(1, keepdim=True)], 1)
        columns = A.T[support]
        values = torch.linalg.solve(columns @ columns.mT, columns @ y[..., None])
        residual = y - (values.mT @ columns)[:, 0]
    return start(A, y)[0].scatter_(1, support, values[..., 0])


def lmmse(A, y, iterations, noise_var):
    return y @ torch.linalg.solve(A @ A.T + noise_var / 0.1 * torch.eye(len(A), device=A.device), A)


# The plain function, the iterations and the vectors that it is timed on.
PLAIN = {
    "amp_sbl": (amp_sbl, 40, 1000),
    "save_sbl": (save_sbl, 20, 1000),
    "uamp_sbl": (uamp_sbl, 30, 1000),
    "em_sbl": (lambda A, y, k, _: exact_sbl(A, y, k, False), 16, 100),
    "mackay_sbl": (lambda A, y, k, _: exact_sbl(A, y, k, True), 7, 100),
    "vamp": (vamp, 10, 1000),
    "ep": (lambda *given: individual(*given, True), 6, 100),
    "vampire": (lambda *given: individual(*given, False), 6, 100),
    "amp": (amp, 20, 1000),
    "ista": (lambda *given: lasso(*given, False), 300, 1000),
    "fista": (lambda *given: lasso(*given, True), 100, 1000),
    "omp": (omp, 22, 1000),
    "lmmse": (lmmse, 1, 1000),
}
