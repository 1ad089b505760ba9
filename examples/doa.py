"""Find the directions of three sources with a 20-antenna array, with no training at all."""

import numpy as np
import scipy.signal

import unfold

rng = np.random.default_rng(0)
angles = np.arange(-90, 90)
A = np.exp(1j * np.pi * np.outer(np.arange(20), np.sin(np.radians(angles))))


def complex_normal(*shape):
    return rng.normal(size=shape) + 1j * rng.normal(size=shape)


sources = np.array([-31, 4, 12])
Y = complex_normal(10, 3) @ A[:, sources + 90].T + 0.5 * complex_normal(10, 20)  # (snapshots, antennas)

spectrum = np.mean(np.abs(unfold.recover(A, Y, joint=True).x) ** 2, axis=0)
peaks, _ = scipy.signal.find_peaks(spectrum, height=0.05 * spectrum.max())
print("Found", angles[peaks], "for sources at", sources)
