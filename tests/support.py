"""Problems and commands that several test files use."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import unfold
from unfold.errors import InputError
from unfold.files import read_array, split_spec

ROOT = Path(__file__).resolve().parent.parent
QUICK = {"steps": 4, "joint_steps": 4, "batch_size": 8, "validation_size": 16, "validate_every": 2, "quiet": True}


def normal(rng, shape, is_complex=False):
    return (rng.normal(size=shape) + 1j * rng.normal(size=shape)) / 2**0.5 if is_complex else rng.normal(size=shape)


def sparse_problem(M=40, N=64, count=8, snr_db=30, is_complex=False, per_vector=False, snapshots=None, seed=0):
    """A, x, y and the noise variance, with a tenth of x non-zero."""
    rng = np.random.default_rng(seed)
    A = normal(rng, (count, M, N) if per_vector else (M, N), is_complex) / M**0.5
    x = normal(rng, (count, snapshots or 1, N), is_complex) * (rng.random((count, 1, N)).argsort(-1) < N // 10)
    noise_var = 0.1 * N / M * 10 ** (-snr_db / 10)
    y = x @ A.swapaxes(-1, -2) + noise_var**0.5 * normal(rng, (count, snapshots or 1, M), is_complex)
    return (A, x, y, noise_var) if snapshots else (A, x[:, 0], y[:, 0], noise_var)


def nmse_db(estimate, x):
    return 10 * np.log10(np.sum(np.abs(np.asarray(estimate) - x) ** 2) / np.sum(np.abs(x) ** 2))


def small_problem(name="bernoulli_gaussian", **changes):
    return unfold.Problem(name, **{"m": 12, "n": 20, "activity": 0.1} | changes)


def arguments(name, *words):
    start = ["-c", "from unfold.cli.recover import main; main()"] if name == "recover" else [str(ROOT / f"{name}.py")]
    return [sys.executable, *start, *map(str, words)]


ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}


def command(name, *words):
    """Run one of the three commands in a process of its own."""
    return subprocess.run(arguments(name, *words), capture_output=True, text=True, env=ENVIRONMENT, timeout=200)


def save_text(text, name="a.csv"):
    Path(name).write_bytes(text.encode())
    return name


def assert_reads(spec, expected):
    array = read_array(spec)
    np.testing.assert_array_equal(array, expected, strict=True)
    assert type(array) is np.ndarray and array.flags.c_contiguous and array.flags.writeable


def assert_refused(spec, cause):
    with pytest.raises(InputError, match=cause) as error:
        read_array(spec)
    assert "\n" not in str(error.value) and split_spec(spec)[0].name in str(error.value)
