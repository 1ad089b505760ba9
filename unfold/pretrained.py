"""What `recover` does by default: the fast layers for every vector, and the exact ones for a second opinion."""

import math
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from unfold.algebra import degrees, energy, rows_of, squared_length, total, wide
from unfold.checkpoint import load
from unfold.driver import Solution, in_user_units, iterate
from unfold.inputs import chunk_size
from unfold.layers import gaussian
from unfold.layers.base import Layer
from unfold.layers.exact_sbl import ExactSbl, MacKayStep
from unfold.layers.vamp_sbl import VampSblState
from unfold.measurement import Measurement
from unfold.network import Network
from unfold.paths import PRETRAINED

COHERENT = 0.8  # from this cosine between two columns on, one variance for all coordinates misleads
LARGEST_EXACT = 2**32  # rank^2 N, beyond which an exact layer takes seconds per vector
FEW_ROWS = 32  # up to so many, the fast layers can settle on a wrong answer, and exact ones are cheap
DOUBT = 0.02  # the share of an estimate's energy that may be in doubt while it is still `ok`
MACKAY = ExactSbl(MacKayStep(), "whitened")


@cache
def shipped(name: str, device: torch.device) -> Network:
    return load(PRETRAINED / f"{name}.ckpt").to(device)


def solve(measurement: Measurement, iterations: int | None) -> Solution:
    """Each vector stops by its own rule, and gets second opinions where its answer may be wrong.

    With `iterations`, it gets exactly so many fast layers and nothing else.
    """
    fast = shipped("vamp_sbl", measurement.y.device).layer(0)
    whitened = fast.prepare(measurement)
    solution = iterate(lambda _: fast, whitened, iterations or fast.max_iterations, iterations is not None)
    Phi, coherent = whitened.matrix, torch.zeros_like(solution.ok)
    if iterations is None and Phi.M**2 * Phi.N <= LARGEST_EXACT:
        coherent = coherent | (Phi.coherence() > COHERENT).view(-1, 1, 1)
        solution = _reconsidered(solution, whitened, coherent, fast)
    return in_user_units(solution._replace(ok=_trusted(solution, coherent)), whitened)


def _reconsidered(solution: Solution, measurement: Measurement, coherent: Tensor, fast: Layer) -> Solution:
    """A second opinion for each way in which the fast layers fail."""
    M, network = measurement.matrix.M, shipped("exact_sbl", measurement.y.device)
    exact, depth = network.layer, network.depth
    lead = 0.5 * degrees(measurement.y) * min(M, FEW_ROWS)  # a settled answer does not yield to an overfitted one
    if M > FEW_ROWS and measurement.noise_var is None:
        solution = _quiet_start(solution, measurement, ~coherent & ~_trusted(solution, coherent), fast, lead)

    asked = coherent | ~solution.ok
    solution = _second_opinion(solution, measurement, asked, exact, depth)
    if coherent.any():  # the exact layers pick among like columns early, and MacKay's rule keeps them open for longer
        doubted = coherent & ~_trusted(solution, coherent)
        solution = _second_opinion(solution, measurement, doubted, _after(MACKAY, 6, exact(0)), 6 + depth)
    if M <= FEW_ROWS:
        solution = _second_opinion(solution, measurement, ~_trusted(solution, coherent) & ~asked, exact, depth, lead)
        # Both networks may take signal for noise. MacKay's rule errs the other way.
        solution = _second_opinion(solution, measurement, ~_trusted(solution, coherent), lambda _: MACKAY, 20, lead)
    return solution


def _after(first: Layer, count: int, then: Layer) -> Callable[[int], Layer]:
    return lambda position: first if position < count else then


def _trusted(solution: Solution, coherent: Tensor) -> Tensor:
    """Whether a vector has settled with little in doubt.

    In doubt is the variance of entries within two standard deviations of zero and, for a coherent matrix, the energy
    of entries so like another non-zero that their variance is three times the noise's.
    """
    assert solution.x_var is not None and solution.noise_var is not None
    x_energy, x_var = energy(solution.x), solution.x_var
    doubt = total(x_var * (x_energy < 4 * x_var))
    if coherent.any():
        doubt = doubt + coherent * total(x_energy * (x_var > 3 * solution.noise_var))
    return solution.ok & (doubt <= DOUBT * total(x_energy))


class _HeldNoise(Layer):
    """A fast layer whose noise variance is put back to 40 dB below y before each iteration."""

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self.layer = layer

    def init(self, measurement: Measurement) -> VampSblState:
        return self.layer.init(measurement)

    def forward(self, state: VampSblState, measurement: Measurement) -> VampSblState:
        Phi = measurement.matrix
        return self.layer(state._replace(noise_var=measurement.full(1e-4) * Phi.N / Phi.rank()), measurement)

    def settled(self, before: VampSblState, after: VampSblState, measurement: Measurement) -> Tensor:
        return measurement.full(0.0).bool()


def _quiet_start(solution: Solution, measurement: Measurement, wanted: Tensor, fast: Layer, lead: float) -> Solution:
    """Near the phase transition the fast layers can take signal for noise, and settle. So they try with little noise.

    Where the noise is real, that ends in doubt again, and is dropped before the costly comparison.
    """
    if not wanted.any():
        return solution
    layer_at, rows = _after(_HeldNoise(fast), 8, fast), wanted.flatten().nonzero().flatten()
    trial = iterate(layer_at, measurement.rows(rows), fast.max_iterations, exact=False)
    promising = wanted.index_put((rows,), _trusted(trial, torch.zeros_like(trial.ok)))
    return _second_opinion(solution, measurement, promising, layer_at, fast.max_iterations, lead)


def _second_opinion(
    solution: Solution,
    measurement: Measurement,
    wanted: Tensor,
    layer_at: Callable[[int], Layer],
    limit: int,
    lead: float = 0.0,
) -> Solution:
    """Where `wanted`, the answer of these layers, in double precision, if it is likelier by `lead` nats."""
    Phi, every = measurement.matrix, wanted.flatten().nonzero().flatten()
    size = chunk_size(16 * gaussian.workspace(Phi.M, Phi.N), every.device, "the exact layers")
    if not len(every):
        return solution
    solution = Solution.combine(torch.clone, solution)
    for rows in every.split(size):
        first, part = rows_of(solution, rows), measurement.rows(rows)
        y = wide(part.y)
        part = part._replace(y=y, matrix=part.matrix.to(y.dtype))
        second = iterate(layer_at, part, limit, exact=False)
        keep_first = _description_length(first, part) <= _description_length(second, part) + lead
        chosen = first.where(keep_first, second)
        chosen = chosen._replace(iterations=first.iterations + second.iterations)
        for field, new in zip(solution, chosen):
            assert field is not None and new is not None
            field[rows] = new.to(field.dtype)
    return solution


def _description_length(solution: Solution, measurement: Measurement) -> Tensor:
    """-log p(y) under the prior N(0, diag |x|^2), plus the nats that it takes to name x's support."""
    assert solution.noise_var is not None
    Phi, prior_var = measurement.matrix, energy(wide(solution.x))
    factor = gaussian.covariance_factor(Phi.A, prior_var, wide(solution.noise_var))
    log_determinants = 2 * factor.diagonal(dim1=1, dim2=2).real.log().unsqueeze(1)
    misfits = energy(gaussian.whiten(factor, measurement.y.mT).mT)
    size = total(prior_var * squared_length(gaussian.whiten(factor, Phi.A), 1)).clamp(0, Phi.N)
    naming = math.lgamma(Phi.N + 1) - (size + 1).lgamma() - (Phi.N - size + 1).lgamma()
    length = degrees(measurement.y) / 2 * total(Phi.row_weight * (log_determinants + misfits)) + naming
    return length.nan_to_num(math.inf)
