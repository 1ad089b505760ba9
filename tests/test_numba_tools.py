"""How kernels are compiled and cached, and their logarithm and exponential."""

import runpy
import tempfile

import numpy as np
import pytest

from unfold.kernels import numba_tools, sweep_numba


@pytest.mark.parametrize("module", [numba_tools, sweep_numba], ids=lambda module: module.__name__)
def test_kernels_need_no_folder_that_can_be_written(module, monkeypatch):
    def refuse(dir):
        raise PermissionError(dir)

    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)  # Numba's way to try a folder
    kernels = [value for value in runpy.run_path(module.__file__).values() if hasattr(value, "py_func")]
    own = [kernel for kernel in kernels if kernel.py_func.__code__.co_filename == module.__file__]
    assert own and all(kernel.stats.cache_path is None for kernel in own)


def test_a_kernel_is_cached_and_takes_options():
    @numba_tools.kernel(fastmath=True)
    def inverse(value):
        return 1 / value

    assert inverse(4.0) == 0.25 and inverse.stats.cache_path and inverse.targetoptions["fastmath"] is True


def test_the_series_are_accurate():
    for value in np.linspace(-80, 80, 401, dtype=np.float32):
        assert numba_tools.exp(value) == pytest.approx(np.exp(float(value)), rel=1e-5, abs=0)
        assert numba_tools.log(np.exp(value)) == pytest.approx(value, rel=1e-6, abs=1e-6)
