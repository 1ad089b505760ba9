"""Every way of calling unfold, timed in one run beside its peers and the bare matrix products.

    python benchmarks/speed.py [--device cuda] [--plot speed.png] [SECTION ...]

The sections are spams, kinds, headline, inference, solvers, sizes, training, commands and scale. On a GPU, name them.
`pip install '.[peers]'` first: spams and headline need SPAMS, and other peers are left out if they are missing.
First calls are timed apart from later ones.
"""

import argparse
import itertools
import tempfile
from functools import partial

import beside_spams
import peers
import torch
from matplotlib.figure import Figure
from plain import PLAIN
from programs import commands, scale, training
from threadpoolctl import threadpool_limits
from timing import first_and_steady, nmse_db, sample, show

import unfold
from unfold.algebra import product
from unfold.recovery import last_matrix

HEADLINE = [({"m": 150, "n": 250, "snr_db": 20}, -23.5), ({"m": 250, "n": 500, "snr_db": 40}, -44.3)]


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
    """Every peer, on the CPU."""
    count, figure = 1000, Figure(figsize=(9.5, 4.2), layout="constrained")
    for (settings, target), axes in zip(HEADLINE, figure.subplots(1, 2)):
        problem = unfold.Problem(**settings)
        A, x, y = sample(problem, count, "cpu")
        runs, spams = peer_runs(A, x, y, problem.facts.noise_var, target), peers.Spams(A, y, problem.facts.noise_var)
        plotted = ["SPAMS OMP", *runs, "recover"]
        runs["recover"] = lambda A=A, y=y: unfold.recover(A, y).x, count
        runs["recover, with its SVD"] = partial(recover_anew, A, y), count
        runs |= sbl_runs(A, x, y, runs["scikit-learn ARD"]) if "scikit-learn ARD" in runs else {}
        rows = [["SPAMS OMP", nmse_db(spams.x(), x), 1e6 * first_and_steady(spams)[1] / count]]
        rows += [[name, nmse_db(run(), x), 1e6 * first_and_steady(run)[1] / n] for name, (run, n) in runs.items()]
        title = f"{settings['m']}x{settings['n']} at {settings['snr_db']} dB"
        show(f"{title}, {count} vectors", rows, ["", "NMSE (dB)", "us per vector"])

        for model in ("lamp_sbl_sparse", "vamp_sbl"):
            net = beside_spams.trained(model, *settings.values())
            calls = [partial(net, y, depth) for depth in range(3, net.depth + 1)]
            curve = [(1e6 * first_and_steady(call, 0, 0.2)[1] / count, nmse_db(call(), x)) for call in calls]
            axes.plot(*zip(*curve), ".-", label=f"{model}, from 3 layers on")
        for (name, db, microseconds), marker in zip((row for row in rows if row[0] in plotted), "*sD^vo"):
            axes.plot(microseconds, db, marker, label=name, markersize=10 if marker == "*" else 6)
        axes.set(xscale="log", xlabel="microseconds per vector", ylabel="NMSE (dB)", title=title)
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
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


ALL = beside_spams.spams, beside_spams.kinds, headline, inference, solvers, sizes, training, commands, scale
SECTIONS = {section.__name__: section for section in ALL}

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
