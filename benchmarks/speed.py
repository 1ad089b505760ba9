"""Every way of calling unfold, timed in one run beside its peers and the bare matrix products.

    python benchmarks/speed.py [--device cuda] [--plot speed.png] [SECTION ...]

The sections are headline, inference, solvers, sizes, training, commands and scale.
Peers that are not installed (`pip install '.[peers]'`) are left out. First calls are timed apart from later ones.
"""

import argparse
import itertools
import math
import tempfile
from functools import partial

import peers
import torch
from matplotlib.figure import Figure
from plain import PLAIN
from programs import commands, scale, training
from threadpoolctl import threadpool_limits
from timing import first_and_steady, sample, show

import unfold
from unfold.algebra import product
from unfold.recovery import last_matrix

HEADLINE = [({"m": 150, "n": 250, "snr_db": 20}, -23.5), ({"m": 250, "n": 500, "snr_db": 40}, -44.3)]


def nmse_db(estimate, x):
    error = torch.as_tensor(estimate).to(x.device) - x[: len(estimate)]
    return round(10 * math.log10(error.abs().square().sum() / x[: len(estimate)].abs().square().sum()), 2)


def trained(problem, layers, device, **settings):
    with tempfile.TemporaryDirectory() as folder:
        return unfold.train("vamp_sbl", problem, layers=layers, device=device, out=folder, quiet=True, **settings).to(
            device
        )


def shortest_network(problem, target, device):
    """A trained network, and the fewest of its layers that reach the target on validation data."""
    net, validation = trained(problem, 10, device), next(problem.batches("validation", 4000, 4000, device))
    return net, next(t for t in range(1, 11) if nmse_db(net(validation.measurement.y, t), validation.signal) <= target)


def recover_anew(A, y, *method, **options):
    """`recover` as on a matrix that it has not seen, so that the SVD counts."""
    last_matrix.forget()
    return unfold.recover(A, y, *method, **options).x


def bare_products(A, y, layers):
    """Two products per layer and nothing else, by the fastest means that the package has."""
    A, adjoint, chunks = A[None], A.mH.contiguous()[None], y.split(len(y) if y.is_cuda else 1000)

    def run():
        for chunk in chunks:
            for _ in range(layers):
                product(A, product(adjoint, chunk))

    return run


def most_non_zeros(N):
    return round(0.1 * N + 3 * (0.09 * N) ** 0.5)


def peer_runs(A, x, y, noise_var, target):
    """Each peer, with its number of vectors. Batched OMP takes the fewest steps that reach the target on these."""
    runs, N = {}, A.shape[1]
    for name, (solve, count) in peers.installed(y.device.type).items():
        capped = [partial(solve, A, y[:count], noise_var, most) for most in range(N // 10, N // 5, 2)]
        reaching = (run for run in capped if nmse_db(run(), x) <= target)
        runs[name] = next(reaching, capped[-1]) if name == "batched OMP" else capped[-1], min(count, len(y))
    return runs


def sbl_runs(A, x, y, ard):
    """The exact SBL solvers, with the fewest iterations that match ARD on its own vectors."""
    target, runs = nmse_db(ard[0](), x), {}
    for method, start in (("em_sbl", "data"), ("em_sbl", "whitened"), ("mackay_sbl", "data")):
        solve = partial(recover_anew, A, method=method, start=start)
        k = next(k for k in range(1, 100) if nmse_db(solve(y[: ard[1]], iterations=k), x) <= target)
        runs[f"{method}, start={start}, {k} iterations"] = partial(solve, y[:100], iterations=k), 100
    return runs


def headline(device, plot):
    count, figure = 32768 if device == "cuda" else 1000, Figure(figsize=(9.5, 4), layout="constrained")
    for (settings, target), axes in zip(HEADLINE, figure.subplots(1, 2)):
        problem = unfold.Problem(**settings)
        A, x, y = sample(problem, count, device)
        net, depth = shortest_network(problem, target, device)
        runs = peer_runs(A, x, y, problem.facts.noise_var, target)
        rivals = list(runs)
        runs["recover"] = partial(recover_anew, A, y), count
        runs["recover, matrix seen before"] = lambda A=A, y=y: unfold.recover(A, y).x, count
        runs |= sbl_runs(A, x, y, runs["scikit-learn ARD"]) if "scikit-learn ARD" in runs else {}
        runs[f"vamp_sbl, {depth} layers"] = partial(net, y, depth), count
        rows = [[name, *first_and_steady(run), vectors, nmse_db(run(), x)] for name, (run, vectors) in runs.items()]
        curve = [(first_and_steady(partial(net, y, t), 0, 0.2)[1], nmse_db(net(y, t), x)) for t in range(2, 11)]
        whole, one = partial(net, y, depth), partial(net, y[0], depth)
        single = [["as loaded", 1e3 * first_and_steady(one, 4)[1]]]
        net.compile()
        rows.append(["the same, compiled", *first_and_steady(whole, 2), count, nmse_db(whole(), x)])
        single.append(["compiled", 1e3 * first_and_steady(one, 4)[1]])
        rows.append([f"{2 * depth} bare products", *first_and_steady(bare_products(A, y, depth)), count, None])

        best = min((steady / n for name, _, steady, n, db in rows if name in rivals and db <= target), default=None)
        table = [[name, db, 1e6 * steady / n, best and best * n / steady, first] for name, first, steady, n, db in rows]
        title = f"{settings['m']}x{settings['n']} at {settings['snr_db']} dB"
        headers = ["", "NMSE (dB)", "us per vector", f"times the best peer at {target} dB", "first call (s)"]
        show(f"{title}, {count} vectors", table, headers)
        show("One vector through that network", single, ["", "ms"])
        axes.plot(*zip(*((1e6 * time / count, db) for time, db in curve)), ".-", label="vamp_sbl, 2 to 10 layers")
        for (name, db, microseconds, *_), marker in zip(table[: len(rivals) + 1], "sD^vo"):
            axes.plot(microseconds, db, marker, label=name)
        axes.set(xscale="log", xlabel="microseconds per vector", ylabel="NMSE (dB)", title=title)
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    if plot:
        figure.savefig(plot, dpi=110)


def inference(device, plot):
    """A network beside batched OMP alone, uncompiled and in each way of compiling it."""
    count = 32768 if device == "cuda" else 1000
    modes = {"compiled": None} | ({"compiled, with CUDA graphs": "reduce-overhead"} if device == "cuda" else {})
    for settings, target in HEADLINE:
        problem = unfold.Problem(**settings)
        A, x, y = sample(problem, count, device)
        net, depth = shortest_network(problem, target, device)
        omp = peer_runs(A, x, y, problem.facts.noise_var, target).get("batched OMP")
        whole = partial(net, y, depth)
        rows = [["batched OMP", *first_and_steady(omp[0]), nmse_db(omp[0](), x)]] if omp else []
        rows.append([f"vamp_sbl, {depth} layers", *first_and_steady(whole), nmse_db(whole(), x)])
        for name, mode in modes.items():
            net.compile(mode=mode)
            rows.append([name, *first_and_steady(whole, 3), nmse_db(whole(), x)])
        rows.append([f"{2 * depth} bare products", *first_and_steady(bare_products(A, y, depth)), None])
        table = [[name, db, 1e6 * time / count, omp and rows[0][2] / time, first] for name, first, time, db in rows]
        ratio = "times batched OMP" if omp else "(batched OMP is not installed)"
        title = f"{settings['m']}x{settings['n']} at {settings['snr_db']} dB, {count} vectors"
        show(title, table, ["", "NMSE (dB)", "us per vector", ratio, "first calls (s)"])


def solvers(device, plot):
    problem, rows = unfold.Problem(), []
    for method, (plain, iterations, count) in PLAIN.items():
        A, x, y = sample(problem, count * (32 if device == "cuda" else 1), device)
        told = {"prior": problem.facts.prior} if method in ("vamp", "ep", "vampire", "lmmse") else {}
        told |= {"noise_var": problem.facts.noise_var} if told or "ista" in method else {}
        told |= {"normalise": False} if method == "vamp" else {}
        ours = partial(recover_anew, A, y, method, iterations=iterations, **told)
        theirs = partial(plain, A, y, iterations, problem.facts.noise_var)
        spent = [1e6 * first_and_steady(run, budget=2)[1] / len(y) for run in (ours, theirs)]
        rows.append([method, iterations, nmse_db(ours(), x), nmse_db(theirs(), x), *spent, spent[1] / spent[0]])
    show(
        "Untrained solvers, 150x250",
        rows,
        ["method", "iterations", "NMSE", "plain NMSE", "us", "plain us", "times faster"],
    )


def sizes(device, plot):
    rows, omp = [], peers.installed(device).get("batched OMP")
    for (M, N), is_complex in itertools.product([(30, 50), (150, 250), (250, 500), (2000, 4000)], [False, True]):
        problem = unfold.Problem(m=M, n=N, snr_db=30, complex=is_complex)
        small = unfold.Problem(m=min(M, 100), n=round(min(M, 100) * N / M), snr_db=30, complex=is_complex)
        net = trained(small, 8, device, steps=25, joint_steps=0)  # its weights serve any matrix
        net = unfold.Network(list(net.layers), problem.facts, net.config, problem.A).to(device)
        for count in (1, 1000, 100_000):
            if device == "cpu" and count * M * N > 2e10:  # minutes for each row
                continue
            A, x, y = sample(problem, count, device)
            runs = [partial(net, y), lambda A=A, y=y: unfold.recover(A, y).x, bare_products(A, y, 8)]
            timings = [first_and_steady(run, 3 if count == 1 else 0, 0.3) for run in runs]
            row = [
                f"{M}x{N}",
                "complex" if is_complex else "real",
                count,
                *(1e6 * steady / count for _, steady in timings),
            ]
            row += [timings[1][0], *(nmse_db(run(y[:1000]), x) for run in (net, lambda y, A=A: unfold.recover(A, y).x))]
            if omp and not is_complex:
                few = y[
                    : min(
                        count,
                        32768 if device == "cuda" else 1000,
                        2**38 // (N * N * N) if device == "cuda" else 2**37 // N**3,
                    )
                ]
                rival = partial(omp[0], A, few, problem.facts.noise_var, most_non_zeros(N))
                row += [1e6 * first_and_steady(rival, budget=0.3)[1] / len(few), nmse_db(rival(), x)]
            rows.append(row)
    headers = [
        "size",
        "data",
        "vectors",
        "8 layers",
        "recover",
        "bare",
        "recover's first call (s)",
        "layers dB",
        "recover dB",
    ]
    show("Microseconds per vector at 30 dB", rows, [*headers, "batched OMP", "OMP dB"])


SECTIONS = {section.__name__: section for section in (headline, inference, solvers, sizes, training, commands, scale)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", default=list(SECTIONS))
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--plot")
    arguments = parser.parse_args()

    torch.set_num_threads(1)
    with threadpool_limits(1):
        for section in arguments.sections:
            SECTIONS[section](arguments.device, arguments.plot)
