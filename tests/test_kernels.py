"""The fused kernels of sequential VAMPire, against the torch layer that defines them."""

import math
import os
import subprocess
import sys
from contextlib import nullcontext
from importlib import import_module
from importlib.util import find_spec
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from reference import vampire as reference

import unfold
from unfold.layers.parts import sequential as updates
from unfold.layers.parts.crossovers import KINDS, Crossover
from unfold.layers.parts.schedules import Schedule
from unfold.layers.seq_vampire import SequentialVampire
from unfold.layers.slots import Delta, LearnedGains
from unfold.measurement import Measurement
from unfold.operators.base import Matrix

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
KERNELS = ["triton"] if INTERPRETED else ["numba", "triton"] if torch.cuda.is_available() else ["numba"]
SIZE = (2, 7, 11) if INTERPRETED else (5, 21, 43)  # vectors, M, N: no multiples of a block or a vector register
full_size = pytest.mark.skipif(INTERPRETED, reason="too slow in Triton's interpreter")

TERNARY = unfold.ternary(0.15)
MIXTURE = unfold.gaussian_mixture([0.7, 0.1, 0.15, 0.05], [0, 2, -1, 0], [0, 0, 0.3, 4])
SMALL = unfold.bernoulli_gaussian(0.2, variance=1e-6)


@pytest.fixture(params=KERNELS)
def device(request, monkeypatch):
    """Where the kernel runs. The interpreter runs Triton's on the CPU."""
    if INTERPRETED:
        monkeypatch.setattr(updates, "_device_kernels", lambda _: import_module("unfold.kernels.sequential_gpu"))
    return "cuda" if request.param == "triton" and not INTERPRETED else "cpu"


def draw(prior, size=SIZE, snr_db=17, shared=False, count=None, dtype=torch.float64, device="cpu"):
    (batch, M, N), generator = size, torch.Generator().manual_seed(0)
    A = torch.randn(1 if shared else batch, M, N, generator=generator) * 0.2 ** torch.rand(N, generator=generator)
    A *= math.sqrt(N) / A.norm(dim=(1, 2), keepdim=True)
    x = prior.sample((batch, 1, N), torch.float32, generator, count)
    noise_var = torch.full((1, 1, 1), prior.active_power * 10 ** (-snr_db / 10), dtype=torch.float64)
    y = x @ A.mT + noise_var.sqrt().float() * torch.randn(batch, 1, M, generator=generator)
    return Measurement(y.to(device, dtype), Matrix(A.to(device, dtype)), noise_var.to(device)), x


def run(layer, measurement, iterations):
    state = layer.to(measurement.y.device).init(measurement)
    for _ in range(iterations):
        state = layer(state, measurement)
    return state


@torch.no_grad()
def by_kernel(layer, measurement, iterations):
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(updates, "_update_block")
        return run(layer, measurement, iterations)


@torch.no_grad()
def by_definition(layer, measurement, iterations):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(updates, "_device_kernels", lambda _: None)
        return run(layer, measurement, iterations)


def assert_matches_definition(layer, measurement, iterations=2, tolerance=1e-7):
    states = by_kernel(layer, measurement, iterations), by_definition(layer, measurement, iterations)
    for actual, expected in zip(*((s.x, s.x_var, s.active, *s.sites, *s.linear[:3], *s.tally) for s in states)):
        if expected is not None:
            torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance * expected.abs().max().item())


def sequential(prior=TERNARY, schedule=("ascending",), crossover="vampire", is_complex=False, **options):
    return SequentialVampire(Crossover(crossover, prior, is_complex), Schedule(*schedule), **options)


@pytest.mark.parametrize(
    "schedule", [("natural",), ("random",), ("descending",), ("ascending", 4), ("natural", 9, "draw"), ("rv+minv",)]
)
def test_schedules(device, schedule):
    iterations = 6 if schedule == ("rv+minv",) else 2
    assert_matches_definition(sequential(schedule=schedule), draw(TERNARY, device=device)[0], iterations)


@pytest.mark.parametrize("crossover", KINDS)
@pytest.mark.parametrize("prior", [TERNARY, MIXTURE, SMALL], ids=["ternary", "mixture", "small"])
def test_priors_and_crossovers(device, prior, crossover):
    measurement, _ = draw(prior, shared=prior is MIXTURE, device=device)
    assert_matches_definition(sequential(prior, crossover=crossover), measurement)


@pytest.mark.parametrize("crossover", KINDS)
def test_learned_gains_and_count(device, crossover):
    layer = sequential(crossover=crossover, gains=LearnedGains, count=3, refresh=True).double()
    layer.gains.theta.data.normal_(std=0.2, generator=torch.Generator().manual_seed(1))
    assert_matches_definition(layer, draw(TERNARY, device=device)[0])


def test_single_precision(device):
    assert_matches_definition(sequential(), draw(TERNARY, dtype=torch.float32, device=device)[0], tolerance=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_zero_column_keeps_its_prior(device, dtype):
    measurement, _ = draw(TERNARY, dtype=dtype, device=device)
    measurement.A[..., 3] = 0
    state = by_kernel(sequential(), measurement, 2)
    assert state.x.isfinite().all()
    torch.testing.assert_close(state.active[..., 3], torch.full_like(state.active[..., 3], TERNARY.activity))


@full_size
@pytest.mark.parametrize("size", [(1, 1, 1), (3, 1, 5), (3, 12, 5), (2, 64, 80), (2, 100, 130)])
def test_shapes(device, size):
    assert_matches_definition(sequential(), draw(TERNARY, size, device=device)[0])


@full_size
def test_matches_reference(device):
    measurement, _ = draw(unfold.ternary(0.05), (3, 50, 100), count=5, device=device)
    x = by_kernel(sequential(unfold.ternary(0.05)), measurement, 5).x
    for estimate, y, A in zip(*(field.cpu().numpy() for field in (x, measurement.y, measurement.A))):
        np.testing.assert_allclose(estimate[0], reference.sequential_vampire(y[0], A, 10**-1.7, 0.05, 5)[-1], atol=1e-4)


@full_size
@pytest.mark.parametrize("snr_db", [10, 20, 30, 40, 50, 60])
def test_single_precision_makes_the_errors_of_double(device, snr_db):
    prior, errors = unfold.ternary(0.05), []
    for dtype in (torch.float32, torch.float64):
        measurement, x = draw(prior, (200, 50, 100), snr_db, count=5, dtype=dtype, device=device)
        estimate = by_kernel(sequential(prior), measurement, 6).x.cpu().numpy()
        assert np.isfinite(estimate).all()
        errors.append((reference.quantize(estimate, 5) != x.numpy()).sum())
    assert errors[0] == pytest.approx(errors[1], rel=0.01)
    assert snr_db < 30 or errors[0] == 0


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_vector_does_not_depend_on_its_batch(device):
    measurement, _ = draw(TERNARY, device=device)
    measurement.A[0, 0, 0] = math.nan
    together, alone = (by_kernel(sequential(), part, 2).x for part in (measurement, measurement.rows(slice(1, 2))))
    assert torch.equal(together[1:2], alone)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_covariance_that_cannot_be_factored_gives_no_answer(device, monkeypatch):
    measurement, _ = draw(TERNARY, device=device)
    sites = sequential().init(measurement).sites
    sites.var[0, 0, 1] = -30
    given = measurement.A, measurement.y, measurement.noise_var, sites, False
    fused = updates.factorise(*given)
    monkeypatch.setattr(updates, "_device_kernels", lambda _: None)
    for inverse in (fused.inverse, updates.factorise(*given).inverse):
        assert inverse[0].isnan().all() and inverse[1:].isfinite().all()


def test_the_state_is_not_mutated(device):
    layer, (measurement, _) = sequential(), draw(TERNARY, device=device)
    state = by_kernel(layer, measurement, 1)
    assert torch.equal(layer(state, measurement).x, layer(state, measurement).x)


def test_threads_give_the_same_answer(monkeypatch):
    measurement, _ = draw(TERNARY, (25, 50, 100))
    answers = []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        answers.append(by_kernel(sequential(), measurement, 2).x)
    assert torch.equal(*answers)


def test_argsort_is_stable_and_always_a_permutation():
    keys = torch.randint(20, (4, 50), generator=torch.Generator().manual_seed(0)) - 10.0
    assert torch.equal(updates.argsort(keys), keys.argsort(stable=True))
    keys[:, ::3] = math.nan
    assert torch.equal(updates.argsort(keys).sort().values, torch.arange(50).expand(4, 50))


def test_rows_beyond_the_fused_factorisation():
    assert_matches_definition(sequential(), draw(TERNARY, (2, 140, 200))[0])


QPSK = unfold.discrete([0, 1, 1j, -1, -1j], [0.8, 0.05, 0.05, 0.05, 0.05])


def draw_any(prior, dtype, snapshots=1, size=SIZE, shared=False):
    """More snapshots get more noise, so that some doubt is left to compare."""
    (batch, M, N), generator, noise_rms = size, torch.Generator().manual_seed(0), 0.2 * math.sqrt(snapshots)
    A = torch.randn(1 if shared else batch, M, N, generator=generator, dtype=dtype) / math.sqrt(M)
    noise = torch.randn(batch, snapshots, M, generator=generator, dtype=dtype)
    y = prior.sample((batch, snapshots, N), dtype, generator) @ A.mT + noise_rms * noise
    return Measurement(y, Matrix(A), torch.full((1, 1, 1), noise_rms**2, dtype=torch.float64))


@pytest.mark.parametrize("crossover", KINDS)
@pytest.mark.parametrize("snapshots", [1, 3])
@pytest.mark.parametrize(
    ("prior", "dtype"), [(QPSK, torch.complex128), (MIXTURE, torch.complex128), (MIXTURE, torch.float64)]
)
def test_complex_data_and_snapshots(prior, dtype, snapshots, crossover):
    layer = sequential(prior, crossover=crossover, is_complex=dtype.is_complex)
    assert_matches_definition(layer, draw_any(prior, dtype, snapshots, shared=prior is QPSK))


def test_many_snapshots_do_not_outweigh_the_evidence_for_a_zero():
    assert_matches_definition(sequential(), draw_any(TERNARY, torch.float64, 80))


@pytest.mark.parametrize(("schedule", "size"), [(("minv",), SIZE), (("ascending",), (2, 140, 150))])
def test_complex_data_where_variances_are_tracked_or_torch_factorises(schedule, size):
    assert_matches_definition(sequential(QPSK, schedule, is_complex=True), draw_any(QPSK, torch.complex128, size=size))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("shared", [False, True])
def test_learned_matrices(dtype, shared):
    (_, M, N), generator = SIZE, torch.Generator().manual_seed(1)
    slots = {"A": Delta(M, N, dtype.is_complex, 0.02), "B": Delta(N, M, dtype.is_complex, 0.02)}
    layer = sequential(is_complex=dtype.is_complex, gains=LearnedGains, refresh=True, **slots).double()
    for parameter in layer.parameters():
        parameter.data.normal_(std=0.3, generator=generator)
    assert_matches_definition(layer, draw_any(TERNARY, dtype, shared=shared))


@torch.no_grad()
def test_a_solve_that_may_not_wait_for_the_compiler_asks_once_and_takes_the_definition(monkeypatch):
    layer, (measurement, _), declined = sequential(), draw(TERNARY), Mock(return_value=False)
    monkeypatch.setattr("unfold.kernels.sequential_cpu.attempt", declined)
    assert torch.equal(run(layer, measurement, 3).x, by_definition(layer, measurement, 3).x)
    assert declined.call_count == 2  # to factorise and to update


@pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")
def test_the_gpu_leaves_complex_data_snapshots_and_a_learned_filter_to_torch():
    takes, A, y = import_module("unfold.kernels.sequential_gpu").takes, torch.ones(1, 4, 6), torch.ones(2, 1, 4)
    assert takes(A, None, y)
    assert not (takes(A + 0j, None, y + 0j) or takes(A, None, y.repeat(1, 2, 1)) or takes(A, A.mT, y))


def test_gradients_take_the_definition():
    layer = sequential(gains=LearnedGains)
    run(layer, draw(TERNARY)[0], 1).x.square().sum().backward()
    assert layer.gains.theta.grad.any()


@pytest.mark.parametrize("case", ["compiling", "own crossover"])
def test_other_cases_take_the_definition(monkeypatch, case):
    measurement, layer = draw(TERNARY)[0], sequential()
    if case == "compiling":
        monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    else:
        layer.crossover = type("Own", (Crossover,), {})("abs", TERNARY, False)
    with pytest.raises(NameError, match="_update_block"):
        by_kernel(layer, measurement, 1)


@pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")
@pytest.mark.parametrize(("hip", "compiler"), [(None, True), (None, False), ("6.4", True)])
def test_a_gpu_on_which_triton_cannot_launch_takes_the_definition(monkeypatch, hip, compiler):
    kernels = import_module("unfold.kernels.sequential_gpu")
    launch = Mock(side_effect=None if compiler else RuntimeError("Failed to find C compiler"))
    monkeypatch.setattr(kernels, "_nothing", {(1,): launch})
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    assert updates._device_kernels.__wrapped__(torch.device("cuda", 0)) is (kernels if compiler and not hip else None)


def test_kernels_are_imported_only_on_use():
    code = "import sys, unfold; assert not {'numba', 'unfold.kernels.sequential_gpu'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=unfold.__path__[0] + "/..")


@pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")
def test_in_the_interpreter():
    """Triton reads TRITON_INTERPRET when it is imported, so the tests of its kernel get a process of their own."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", "triton"]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


class CompileOnly:
    """Stands in for a Triton kernel's launch, and compiles it for an H100 instead, which needs no GPU."""

    def __init__(self, kernel):
        self.kernel, self.binaries = kernel, []

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *values, num_warps, maxnreg=None, **named):
        import triton
        from triton.backends.compiler import GPUTarget

        values = dict(zip(self.kernel.arg_names, values)) | named
        constants = {p.name: values[p.name] for p in self.kernel.params if p.is_constexpr or values[p.name] is None}
        pointers = {torch.float32: "*fp32", torch.float64: "*fp64", torch.int64: "*i64"}
        kinds = {name: pointers[value.dtype] if torch.is_tensor(value) else "i32" for name, value in values.items()}
        signature = {name: "constexpr" if name in constants else kinds[name] for name in self.kernel.arg_names}
        source = triton.compiler.ASTSource(self.kernel, signature, constants)
        compiled = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": num_warps, "maxnreg": maxnreg})
        self.binaries.append(compiled.asm["cubin"])


@full_size
@pytest.mark.parametrize(
    ("crossover", "schedule", "dtype"),
    [
        ("vampire", "ascending", torch.float32),
        ("vampire", "minv", torch.float64),
        ("keep", "natural", torch.float32),
        ("abs", "natural", torch.float32),
        ("bounded", "natural", torch.float32),
    ],
)
def test_the_triton_kernels_compile_for_a_gpu(crossover, schedule, dtype, monkeypatch):
    """The interpreter checks what they compute, but not their types."""
    pytest.importorskip("triton")
    kernels = import_module("unfold.kernels.sequential_gpu")
    stand_ins = {name: CompileOnly(getattr(kernels, name)) for name in ("_factorise", "_update")}
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(kernels, name, stand_in)
    monkeypatch.setattr(updates, "_device_kernels", lambda _: kernels)
    layer = SequentialVampire(Crossover(crossover, MIXTURE, False), Schedule(schedule))
    unfold.recover(torch.ones(2, 50, 100), torch.ones(2, 50, dtype=dtype), layer, noise_var=1, iterations=1)
    assert all(stand_in.binaries[0].startswith(b"\x7fELF") for stand_in in stand_ins.values())
