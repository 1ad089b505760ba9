"""`unfold-recover`: estimates from files."""

import argparse
import sys
from contextvars import copy_context
from pathlib import Path
from typing import Any

import numpy as np

from unfold import priors
from unfold.cli.failures import one_line_errors
from unfold.errors import InputError, require
from unfold.files import check_output, read_array, write_arrays
from unfold.machine.arithmetic import FUSING
from unfold.machine.devices import pick_device
from unfold.network.checkpoint import load
from unfold.recovery.door import NAMES, recover

SMALL_FILE = 2**16  # numbers in y, which torch solves sooner than Numba is imported
PRIORS = {"ternary": priors.ternary, "bernoulli_gaussian": priors.bernoulli_gaussian}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> Any:
        raise InputError(message)


def parser() -> Parser:
    purpose = "Estimate sparse x from y = A x + w. FILE:NAME picks a variable."
    parser = Parser(prog="unfold-recover", description=purpose)
    parser.add_argument("y", metavar="FILE[:NAME]", help="the measurements, as rows or as columns")
    parser.add_argument("-o", "--output", required=True, help="x; a .npz or .mat also gets the rest of the result")
    parser.add_argument("--matrix", metavar="FILE[:NAME]", help="A, (M, N)")
    parser.add_argument("--checkpoint", help="a run's folder or a .ckpt file")
    parser.add_argument("--method", choices=NAMES, metavar="NAME", help=f"instead of the default: {', '.join(NAMES)}")
    parser.add_argument("--iterations", "--layers", type=int, help="run exactly so many")
    parser.add_argument("--noise-var", type=float, help="the noise variance, if known")
    parser.add_argument("--prior", choices=PRIORS, help="for methods that take one; needs --activity")
    parser.add_argument("--activity", type=float, help="the prior's share of non-zeros")
    parser.add_argument("--joint", action="store_true", help="the vectors are snapshots that share one support")
    parser.add_argument("--intercept", action="store_true", help="each vector holds an unknown constant too")
    parser.add_argument("--vectors", choices=("rows", "columns"), help="needed only where both fit")
    parser.add_argument("--device", default="cpu", help="cpu (default), cuda or auto")
    parser.add_argument("--overwrite", action="store_true", help="replace the output file if it exists")
    return parser


@one_line_errors()
def main() -> None:
    copy_context().run(run, parser().parse_args())  # so that `FUSING` holds for this run alone


def run(arguments: argparse.Namespace) -> None:
    output, device = Path(arguments.output).expanduser(), pick_device(arguments.device)
    check_output(output, arguments.overwrite)
    require(arguments.matrix or arguments.checkpoint, "give --matrix or --checkpoint")
    require(not (arguments.method and arguments.checkpoint), "give --method or --checkpoint, not both")
    require((arguments.prior is None) == (arguments.activity is None), "--prior and --activity go together")
    network = load(arguments.checkpoint).to(device) if arguments.checkpoint else None
    stored = read_array(arguments.y)
    FUSING.set(stored.size > SMALL_FILE)

    if network is not None and arguments.matrix is None:
        require(arguments.noise_var is arguments.prior is None, "a checkpoint has its own prior and noise level")
        joint = network.facts.snapshots > 1
        require(joint or not arguments.joint, "--joint needs a network that was trained on snapshots")
        require(not arguments.intercept, "a network with its own matrix takes no --intercept")
        y, columns = _as_rows(stored, network.facts.M, arguments.vectors)
        result = network.recover(y, arguments.iterations)
        if output.suffix.lower() not in (".npy", ".npz", ".mat"):
            result = result._replace(x=result.x.reshape(*y.shape[:-1], -1))
    else:
        require(arguments.y != arguments.matrix, "y and --matrix are the same array: name each, as in FILE:NAME")
        A = read_array(arguments.matrix)
        require(A.ndim == 2, f"the matrix must have two axes, but it is {A.shape}")
        y, columns = _as_rows(stored, len(A), arguments.vectors)
        options: dict[str, Any] = {"prior": PRIORS[arguments.prior](arguments.activity)} if arguments.prior else {}
        options |= {key: getattr(arguments, key) for key in ("iterations", "noise_var", "joint", "intercept", "device")}
        result = recover(A, y, network or arguments.method, **options)

    if network is None or network.dictionary is None:
        result = result._replace(coefficients=None)
    arrays = {name: part for name, part in result._asdict().items() if part is not None}
    for name, array in arrays.items():
        if columns:  # the axes of a vector go first again, and the others back into their order
            lead = min(array.ndim, y.ndim - 1)
            arrays[name] = array.transpose(*range(lead, array.ndim), *reversed(range(lead)))
    write_arrays(output, arrays)
    print(f"Wrote x {arrays['x'].shape} to {output}")
    if not result.ok.all():
        reasons = ", ".join(f"{n} {name}" for name, n in zip(*np.unique(result.status[~result.ok], return_counts=True)))
        share = f"{(~result.ok).sum()} of {result.ok.size}"
        print(f"Warning: {share} vectors should not be trusted: {reasons}.", file=sys.stderr)


def _as_rows(y: np.ndarray, M: int, vectors: str | None) -> tuple[np.ndarray, bool]:
    """y with M last, and whether the file has it first."""
    require(y.ndim > 0, "y is a single number")
    fits = {"rows": y.shape[-1] == M, "columns": y.shape[0] == M}
    if vectors is None:
        both = all(fits.values()) and y.ndim > 1 and y.size > 1
        require(not both, f"y is {y.shape}, so its vectors could be rows or columns: choose --vectors rows|columns")
        vectors = "rows" if fits["rows"] else "columns"
    require(fits[vectors], f"y is {y.shape}, but the matrix has M = {M} rows, so each vector needs {M} entries")
    return (y, False) if vectors == "rows" else (y.T, True)
