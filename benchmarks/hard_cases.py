"""Ordinary problems on which a solver made for i.i.d. matrices goes wrong.

Unless a case says otherwise: a 150x250 Gaussian matrix, a tenth of x Gaussian and the rest 0, and white noise at 30 dB.
"""

import itertools
import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pywt
import scipy.fft
import scipy.linalg
import scipy.signal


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


def filtered(taps, at_random=False):
    """A circular convolution with `taps(rng)`, of which M outputs are kept: evenly spaced, or at random."""

    def matrix(rng, M, N):
        kernel = taps(rng)
        A = scipy.linalg.circulant(np.pad(kernel, (0, N - len(kernel))))
        return A[rng.permutation(N)[:M] if at_random else np.arange(M) * N // M]

    return matrix


def ricker(rng):
    phase = (np.pi * 0.1 * np.arange(-25, 26)) ** 2
    return (1 - 2 * phase) * np.exp(-phase)


def ringing(rng):
    return np.exp(-np.arange(60) / 12) * np.sin(0.9 * np.arange(60))


def echoes(rng):
    """A short pulse, and five weaker copies."""
    paths = np.zeros(60)
    paths[0], paths[rng.choice(np.arange(3, 60), 5, replace=False)] = 1, rng.uniform(-0.7, 0.7, 5)
    return np.convolve(paths, np.hanning(7))


def steps(rng, M, N):
    return np.tril(np.ones((M, N)))


def wavelets(N):
    """The db4 basis, as columns."""
    return np.concatenate(pywt.wavedec(np.eye(N), "db4", "periodization", level=5, axis=0)).T


def masked_wavelets(rng, M, N):
    return wavelets(N)[np.sort(rng.permutation(N)[:M])]


def polynomials(spread):
    """All monomials of three variables up to the fourth degree."""

    def matrix(rng, M, N):
        state = spread * rng.normal(size=(M, 3)) + spread / 2
        terms = (term for degree in range(5) for term in itertools.combinations_with_replacement(range(3), degree))
        return np.stack([state[:, term].prod(1) for term in terms], 1)

    return matrix


def cosines_and_sines(rng, M, N):
    """Its last column is what rounding leaves of sin(pi t)."""
    phase = 2 * np.pi * np.outer(rng.permutation(N - 2)[:M], np.arange(N // 2)) / (N - 2)
    return np.hstack([np.cos(phase), np.sin(phase)])


def faint_columns(rng, M, N):
    return gaussian(rng, M, N) * np.where(np.arange(N) < N // 10, 1e-3, 1)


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


def on_strong_columns(rng, A, shape):
    return rng.normal(size=shape) * (np.linalg.norm(A, axis=0) > 0.1)


def dominated(share):
    """That share of the entries is 60 dB stronger than the others."""
    return lambda rng, A, shape: rng.normal(size=shape) * np.where(rng.random(shape) < share, 1, 1e-3)


def excerpts(record):
    """The db4 coefficients of random stretches of one of PyWavelets' sample records."""

    def values(rng, A, shape):
        (count, N), rows = shape, np.atleast_2d(record()).astype(float)
        starts = rng.integers(rows.shape[1] - N + 1, size=(count, 1))
        return rows[rng.integers(len(rows), size=(count, 1)), starts + np.arange(N)] @ wavelets(N)

    return values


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
    "ricker": Case(filtered(ricker), 250, activity=0.05),
    "lowpass65": Case(filtered(lambda rng: scipy.signal.firwin(65, 0.5)), 125, activity=0.05, snr_db=50),
    "lowpass65mask": Case(filtered(lambda rng: scipy.signal.firwin(65, 0.8), True), 125, activity=0.05, snr_db=50),
    "random65": Case(filtered(lambda rng: rng.normal(size=65), True), 125, activity=0.1, snr_db=50),
    "boxcar": Case(filtered(lambda rng: np.ones(9)), 250, activity=0.05),
    "ringing": Case(filtered(ringing), 250, activity=0.05),
    "echoes": Case(filtered(echoes), 250, activity=0.05),
    "steps": Case(steps, 128, 128, 0.04, snr_db=40),
    "blur2@15dB": Case(blur(2), 250, activity=0.04, snr_db=15),
    "blur2powerlaw": Case(blur(2), 250, activity=1, values=power_law),
    "blur1630": Case(blur(2), 1630, 1630, 0.03),
    "polynomials": Case(polynomials(1), 200, 35, count=4),
    "polynomials_inv": Case(polynomials(10), 200, 35, count=4, values=against_columns),
    "cos+sin": Case(cosines_and_sines, 64, 130, count=5, values=on_strong_columns, snr_db=24),
    "faint": Case(faint_columns, 100, 200, 0.05, values=on_strong_columns, snr_db=20),
    "dominant": Case(values=dominated(0.1), snr_db=80),
    "half_dominant": Case(values=dominated(0.4), snr_db=86),
    "wavelet_mask": Case(masked_wavelets, 160, 256, 0.05),
    "ecg_mask": Case(masked_wavelets, 128, 256, 1, values=excerpts(pywt.data.ecg), snr_db=np.inf),
    "ecg_gaussian": Case(gaussian, 128, 256, 1, values=excerpts(pywt.data.ecg), snr_db=np.inf),
    "image_mask": Case(masked_wavelets, 128, 256, 1, values=excerpts(pywt.data.ascent), snr_db=40),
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
