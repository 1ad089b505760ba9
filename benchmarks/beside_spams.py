"""The sections of speed.py that race the kernels: against SPAMS's OMP, and against themselves on other data."""

import tempfile
from functools import cache, partial

import peers
import torch
from timing import nmse_db, race, sample, show

import unfold

VECTORS, SINGLES = 4000, 25
PROBLEMS = (
    (30, 50, 30),
    (64, 128, 30),
    (150, 250, 10),
    (150, 250, 20),
    (250, 500, 40),
    (500, 1000, 20),
    (1000, 2000, 30),
)
WITH_NETWORKS = (150, 250, 20), (250, 500, 40)
MODELS = "lamp_sbl_sparse", "lamp_sbl", "vamp_sbl"


@cache
def trained(model, M, N, snr_db):
    """With the model's default settings."""
    with tempfile.TemporaryDirectory() as folder:
        return unfold.train(model, unfold.Problem(m=M, n=N, snr_db=snr_db), device="cpu", out=folder, quiet=True)


def fewest_layers(net, problem):
    """That are as accurate as SPAMS on validation data."""
    batch = next(problem.batches("validation", VECTORS, VECTORS))
    y, x = batch.measurement.y[:, 0], batch.signal[:, 0]
    target = nmse_db(peers.Spams(problem.A, y, problem.facts.noise_var).x(), x)
    return next((depth for depth in range(1, net.depth) if nmse_db(net(y, depth), x) <= target), net.depth)


def recovered(A, y, **options):
    return unfold.recover(A, y.numpy(), **options).x


def one_by_one(calls):
    return lambda: [call() for call in calls]


def spams(device, plot):
    rows = []
    for M, N, snr_db in PROBLEMS:
        problem, count = unfold.Problem(m=M, n=N, snr_db=snr_db), VECTORS if N <= 1000 else 200
        (A, x, y), noise_var = sample(problem, count, "cpu"), problem.facts.noise_var
        ours = {
            "recover": partial(recovered, A.numpy()),
            "omp": partial(recovered, A.numpy(), method="omp", noise_var=noise_var),
        }
        for model in MODELS if (M, N, snr_db) in WITH_NETWORKS else ():
            net = trained(model, M, N, snr_db)
            for depth in sorted({fewest_layers(net, problem), net.depth}):
                ours[f"{model}, {depth} layers"] = partial(net, layers=depth)
        peer, singles = peers.Spams(A, y, noise_var), y[:SINGLES]
        batches = race([peer, *(partial(solve, y) for solve in ours.values())])
        each = [[peers.Spams(A, one[None], noise_var) for one in singles]]
        ones = race([*map(one_by_one, each + [[partial(solve, one) for one in singles] for solve in ours.values()])])
        errors = [nmse_db(found, x) for found in (peer.x(), *(solve(y) for solve in ours.values()))]
        for name, error, batch, one in zip(["SPAMS", *ours], errors, batches, ones):
            times = 1e6 * batch / count, batches[0] / batch, 1e6 * one / SINGLES, ones[0] / one
            rows.append([f"{M}x{N}, {snr_db} dB", name, error, *times])
    show("Beside SPAMS", rows, ["", "", "NMSE (dB)", "us per vector", "times SPAMS", "one vector (us)", "times SPAMS"])


def on_threads(threads, call):
    def run():
        torch.set_num_threads(threads)
        call()
        torch.set_num_threads(1)

    return run


def kinds(device, plot):
    """Complex data, double precision and a second thread, each against real float32 on one thread."""
    rows = []
    for model in ("recover", *MODELS):
        calls = []
        for is_complex in (False, True):
            problem = unfold.Problem(complex=is_complex)
            A, _, y = sample(problem, 5 * VECTORS, "cpu")
            with tempfile.TemporaryDirectory() as folder:  # the time of a network does not depend on its last digits
                short = {"steps": 0, "joint_steps": 100, "device": "cpu", "out": folder, "quiet": True}
                solve = partial(unfold.recover, A) if model == "recover" else unfold.train(model, problem, **short)
            calls.append(partial(solve, y))
            if not is_complex:
                double = partial(unfold.recover, A.double()) if model == "recover" else solve
                calls += [on_threads(2, calls[0]), partial(double, y.double())]
        real, two, double, complex_time = race(calls)
        rows.append([model, complex_time / real, double / real, real / two])
    show(
        "150x250, 20,000 vectors",
        rows,
        ["", "complex, times as long", "double, times as long", "two threads, speed-up"],
    )
