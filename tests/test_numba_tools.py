"""How kernels are compiled and cached, and formulas on floats."""

import runpy
import tempfile

import numba
import numpy as np
import pytest
import torch

from unfold.formulas import power_law
from unfold.kernels import floats, numba_tools, search, sequential_cpu
from unfold.machine.arithmetic import plain_arithmetic


@pytest.mark.parametrize("module", [search, sequential_cpu], ids=lambda module: module.__name__)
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


@pytest.mark.parametrize(("real", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-13)])
def test_a_formula_gives_on_floats_what_it_gives_on_tensors(real, tolerance):
    floats.on_floats(power_law)

    @numba.njit
    def on_floats(r_var, r_energy, one):
        law = power_law.law_of(power_law.PowerLawGains(one + one, one, one, one, one, one), r_var, one + one)
        own = r_energy * law.scale
        return law.log_odds, *power_law.switch(law, power_law.evidence(law, own, one), own, one)

    for r_var, r_energy in np.exp(np.random.default_rng(0).uniform(-12, 6, (200, 2))).astype(real):
        one, found = torch.tensor(real(1)), on_floats(r_var, r_energy, real(1))
        law = power_law.law_of(power_law.PowerLawGains(2 * one, *[one] * 5), torch.tensor(r_var), 2)
        own = torch.tensor(r_energy) * law.scale
        expected = law.log_odds, *power_law.switch(law, power_law.evidence(law, own, 1), own, 1)
        assert found == pytest.approx([value.item() for value in expected], rel=tolerance, abs=tolerance)
    assert on_floats.nopython_signatures[0].return_type.dtype == numba.from_dtype(real)


def test_small_jobs_pass_up_a_kernel_that_is_not_compiled_until_there_are_many(monkeypatch, caplog):
    monkeypatch.setattr(numba_tools, "_passed_up", set())
    monkeypatch.setattr(numba_tools, "MOST_PASSED_UP", 3)
    monkeypatch.setattr(numba.core.dispatcher.Dispatcher, "enable_caching", lambda _: None)
    numba_tools._announce.cache_clear()
    first, second = (numba_tools.kernel(lambda: 1) for _ in range(2))
    call = plain_arithmetic()(lambda: {numba_tools.attempt(first, 100) for _ in range(50)})
    assert [call() for _ in range(5)] == [{False}] * 3 + [{True}] * 2
    numba_tools._passed_up.clear()
    assert numba_tools.attempt(second, numba_tools.LARGE_JOB) and numba_tools.attempt(second, 1)
    assert caplog.text.count("compiling") == 1
