import pytest
import torch

from unfold.kernels import numba_tools

torch.set_num_threads(1)  # the tests run in parallel processes
# Every job waits for the compiler, so that no test depends on what is in the cache.
numba_tools.MOST_PASSED_UP = 0


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["cpu", *(["cuda"] if torch.cuda.is_available() else [])])
def device(request):
    return request.param
