"""49 ordinary problems on which a solver made for i.i.d. matrices goes wrong.

Unless a case says otherwise: a 150x250 Gaussian matrix, a tenth of x Gaussian and the rest 0, and white noise at 30 dB.
"""

import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.fft
import scipy.linalg


class Draw(NamedTuple):
    A: np.ndarray
    x: np.ndarray  # (vectors, N)
    y: np.ndarray
    noise_var: float


def gaussian(rng, M, N):
    return rng.normal(size=(M, N))


def zero_one(rng, M, N):
    return (rng.random((M, N)) < 0.5) * 1.0


def kappa100(rng, M, N):
    U, _, V = np.linalg.svd(gaussian(rng, M, N), full_matrices=False)
    return U * np.logspace(0, -2, M) @ V


def shifted(mean):
    return lambda rng, M, N: gaussian(rng, M, N) + mean


def expander(ones):
    return lambda rng, M, N: (rng.random((M, N)).argsort(0) < ones) * 1.0


def dct_rows(rng, M, N):
    return scipy.fft.dct(np.eye(N), norm="ortho", axis=0)[rng.permutation(N)[:M]]


def hadamard_rows(rng, M, N):
    return scipy.linalg.hadamard(N)[rng.permutation(N)[:M]] * 1.0


def gains(rng, count, db):
    return rng.permutation(np.logspace(0, -db / 20, count))


def unequal_columns(db):
    return lambda rng, M, N: gaussian(rng, M, N) * gains(rng, N, db)


def unequal_rows(rng, M, N):
    return gaussian(rng, M, N) * gains(rng, M, 40)[:, None]


def zero_column(rng, M, N):
    return gaussian(rng, M, N) * (np.arange(N) != 7)


def repeated_rows(rng, M, N):
    return gaussian(rng, M - 50, N)[np.arange(M) % (M - 50)]


def correlated(rho):
    return lambda rng, M, N: gaussian(rng, M, N) @ np.linalg.cholesky(scipy.linalg.toeplitz(rho ** np.arange(N))).T


def blur(width):
    return lambda rng, M, N: np.exp(-((np.arange(M)[:, None] * N / M - np.arange(N)) ** 2) / (2 * width**2))


def spikes_and_dct(rng, M, N):
    return np.hstack([np.eye(M), scipy.fft.dct(np.eye(M), norm="ortho", axis=0)])


def oversampled_dct(rng, M, N):
    A = np.cos(np.pi * np.outer(np.arange(M) + 0.5, np.arange(N)) / N)
    return A / np.linalg.norm(A, axis=0)


def normal(rng, A, shape):
    return rng.normal(size=shape)


def magnitudes(rng, A, shape):
    return np.abs(rng.normal(size=shape))


def signs(rng, A, shape):
    return rng.choice([-1.0, 1.0], shape)


def ones(rng, A, shape):
    return np.ones(shape)


def wide_range(rng, A, shape):
    return signs(rng, A, shape) * 10 ** (-3 * rng.random(shape))


def power_law(rng, A, shape):
    return signs(rng, A, shape) * (1.0 + rng.random(shape).argsort(1)) ** -1.5


def against_columns(rng, A, shape):
    return rng.normal(size=shape) / np.linalg.norm(A, axis=0)


def outliers(rng, noise):
    return noise * np.where(rng.random(noise.shape) < 0.02, 30, 1)


def repeated_noise(rng, noise):
    return noise[:, np.arange(noise.shape[1]) % (noise.shape[1] - 50)]


class Case(NamedTuple):
    matrix: Callable = gaussian
    M: int = 150
    N: int = 250
    activity: float = 0.1
    count: int | None = None  # exactly so many non-zeros
    values: Callable = normal
    snr_db: float = 30
    noise: Callable = lambda rng, noise: noise
    scale: float = 1


CASES = {
    "iid": Case(),
    "iid100x400": Case(gaussian, 100, 400, 0.05),
    "kappa100": Case(kappa100),
    "mean1": Case(shifted(1)),
    "mean5": Case(shifted(5), snr_db=44),
    "bern01": Case(zero_one),
    "bern100x400": Case(zero_one, 100, 400, 0.05),
    "expander8": Case(expander(8)),
    "expander3": Case(expander(3)),
    "dct": Case(dct_rows),
    "hadamard": Case(hadamard_rows, N=256),
    "col20": Case(unequal_columns(20)),
    "col40": Case(unequal_columns(40)),
    "zerocol": Case(zero_column),
    "duprows": Case(repeated_rows),
    "ar.5": Case(correlated(0.5)),
    "ar.9": Case(correlated(0.9)),
    "blur1": Case(blur(1), 250),
    "blur2": Case(blur(2), 250, activity=0.04),
    "blur2dec": Case(blur(2), 125, activity=0.04),
    "tall300x150": Case(gaussian, 300, 150),
    "tall500x50": Case(gaussian, 500, 50),
    "square": Case(gaussian, 200, 200),
    "10x20": Case(gaussian, 10, 20, count=2),
    "30x50": Case(gaussian, 30, 50),
    "50x1000": Case(gaussian, 50, 1000, count=3),
    "1000x2000": Case(gaussian, 1000, 2000),
    "pm1": Case(values=signs),
    "nonneg": Case(values=magnitudes),
    "nonneg+bern": Case(zero_one, values=magnitudes),
    "dyn60": Case(values=wide_range),
    "dyn60@70dB": Case(values=wide_range, snr_db=70),
    "powerlaw": Case(activity=1, values=power_law),
    "single": Case(count=1),
    "noiseonly": Case(count=0),
    "noiseless": Case(snr_db=np.inf),
    "y1e-12": Case(scale=1e-12),
    "y1e12": Case(scale=1e12),
    "act.3": Case(activity=0.3),
    "snr5": Case(snr_db=5),
    "act.45": Case(activity=0.45),
    "col40inv": Case(unequal_columns(40), values=against_columns),
    "row40": Case(unequal_rows),
    "dup_same_y": Case(repeated_rows, noise=repeated_noise),
    "tall_dense": Case(gaussian, 300, 100, 1),
    "spikes+dct": Case(spikes_and_dct, 128, 256),
    "dct2x": Case(oversampled_dct, 128, 256, 0.04),
    "binary01": Case(values=ones),
    "outliers": Case(noise=outliers),
}


def draw(name: str, seed: int, vectors: int = 200) -> Draw:
    case, rng = CASES[name], np.random.default_rng([seed, zlib.crc32(name.encode())])
    shape = (min(vectors, 32) if case.M >= 1000 else vectors, case.N)
    A = case.matrix(rng, case.M, case.N)
    A *= np.sqrt(case.N) / np.linalg.norm(A)
    lots = rng.random(shape)
    rank = lots.argsort(1).argsort(1)
    support = (lots < case.activity) | (rank == 0) if case.count is None else rank < case.count
    x = case.scale * case.values(rng, A, shape) * support
    clean = x @ A.T
    noise_var = np.mean(clean**2) * 10 ** (-case.snr_db / 10) if x.any() else 1.0
    noise = case.noise(rng, np.sqrt(noise_var) * rng.normal(size=clean.shape))
    return Draw(A, x, clean + noise, float(np.mean(noise**2) if case.noise is outliers else noise_var))
