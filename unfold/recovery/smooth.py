"""A smooth prior for signals that are compressible rather than sparse, such as real ones in a wavelet basis.

There the search explains y with too few entries of too large a size, which a coherent matrix makes costly. This is
exact SBL under the prior exp(-|x_j| / s_j), in the user's units. The scale s_j follows the neighbours of j, as the
coefficients of a transform come in bands.
"""

import math

import torch
from torch import Tensor, nn

from unfold.algebra import energy, mean, reals_per_entry, rows_of, total
from unfold.formulas.trust import GROSS
from unfold.layers.exact_sbl import ExactSbl, ExactState, Fit, posterior_var, spare_measurements
from unfold.layers.parts import gaussian
from unfold.machine.memory import chunk_size
from unfold.measurement import Measurement
from unfold.operators.base import Operator
from unfold.recovery.columns import column_scales, has_weak_columns
from unfold.recovery.trust import expected_error
from unfold.solving.solution import Solution, Status, redo

LARGEST = 2**32  # rank^2 N, beyond which this takes minutes per vector
GLANCE, ITERATIONS = 5, 16
MARGIN = 4.0  # nats per non-zero, within which the two rough figures for -log p(y) cannot decide
SMALL = 0.03  # on compressible signals the search can expect less than this, and be wrong by more than all of x
OPTIMISM = 8.0  # how many times too small the expected error can be
REACH = 8  # neighbours, over which their weight falls by e
WINDOW = (-torch.arange(-5 * REACH, 5 * REACH + 1).double().abs() / REACH).exp().view(1, 1, -1)
BANDED = 1.1  # times as often


def vague(searched: Solution, measurement: Measurement) -> Tensor:
    """Whether many entries may or may not be in the support. On weak columns a mistake costs the most."""
    chance = searched.nonzero
    assert chance is not None
    doubtful = total(chance * (1 - chance)) * (1 + has_weak_columns(measurement.operator))
    return doubtful > (0.05 * total(chance)).clamp_min(1)


def banded(searched: Solution) -> Tensor:
    """Whether the neighbours of non-zeros are non-zero more often than any entry is."""
    chance = searched.nonzero
    assert chance is not None
    around = (_nearby(chance) - chance) / (_nearby(torch.ones_like(chance[:1])) - 1)
    return total(chance * around) > BANDED * total(chance) * mean(chance)


def smoothed(gate: Tensor, searched: Solution, measurement: Measurement) -> Solution:
    """The better of the two answers, for the vectors that pass the gate."""
    Phi, chance = measurement.operator, searched.nonzero
    assert chance is not None
    if Phi.M**2 * Phi.N > LARGEST:
        return searched.flagged(gate & (total(chance) > Phi.measurements() / 10), Status.UNCERTAIN)
    size = chunk_size(16 * gaussian.workspace(Phi.M, Phi.N), gate.device, "the smooth prior") if gate.any() else None
    return redo(gate, _at_a_glance, searched, measurement, size)


def _at_a_glance(searched: Solution, measurement: Measurement) -> Solution:
    glance, state = _smooth(measurement)
    hopeful = _lead(glance, searched) > -3 * MARGIN * (1 + has_weak_columns(measurement.operator))
    state = rows_of(state, hopeful.nonzero()[:, 0])
    return redo(hopeful, lambda sparse, some: _in_full(sparse, some, state), searched, measurement)


def _in_full(searched: Solution, measurement: Measurement, glanced: ExactState) -> Solution:
    """The smooth answer where it is the likelier or, being about as likely, expects a small or the smaller error."""
    smooth = _smooth(measurement, glanced)[0].after(searched)
    error = expected_error(smooth, measurement)
    Phi = measurement.operator  # if its columns are independent, a small error may only say that the noise was fitted
    safer = error < expected_error(searched, measurement).clamp(SMALL, GROSS)
    safer &= (Phi.rank() < Phi.N) | (Phi.measurements() > Phi.N)
    smooth = smooth.flagged(OPTIMISM * error > GROSS, Status.UNCERTAIN)
    return smooth.where(_lead(smooth, searched) > -MARGIN * safer, searched)


def _lead(smooth: Solution, searched: Solution) -> Tensor:
    """In nats for each of the search's non-zeros, after a few for its being the default."""
    assert smooth.nats is not None and searched.nats is not None and searched.nonzero is not None
    return (searched.nats - smooth.nats - 8) / total(searched.nonzero)


def _smooth(measurement: Measurement, glanced: ExactState | None = None) -> tuple[Solution, ExactState]:
    """The answer at a glance or, going on from one, in full. Its `nats` are an upper bound."""
    Phi, D = measurement.operator, reals_per_entry(measurement.y)
    layer = ExactSbl(step := LaplaceStep(Phi), "whitened")
    state = glanced or layer.init(measurement)._replace(prior_var=step.scale * Phi.N / total(step.weight))
    for _ in range(ITERATIONS - GLANCE if glanced else GLANCE):
        before, state = state, layer(state, measurement)

    # The prior lies above a Gaussian with the variances `prior_var`, times a factor that depends only on z.
    factor = gaussian.covariance_factor(Phi.dense(), state.prior_var, state.noise_var)
    log_determinants = 2 * factor.diagonal(dim1=1, dim2=2).real.log().unsqueeze(1)
    misfits, z = energy(gaussian.whiten(factor, measurement.y.mT).mT), step.relative_sizes(before)
    normaliser = math.lgamma(D) - math.lgamma(D / 2) + math.log(2) - D / 2 * math.log(2 * D)
    nats = D / 2 * total(Phi.row_weight() * (log_determinants + misfits)) + total(D / 2 * (z - z.log()) + normaliser)

    x, x_var, count = state.x, posterior_var(state), measurement.full(ITERATIONS if glanced else GLANCE).long()
    return Solution(x, x_var, state.noise_var.expand_as(nats), count, 0 * count, torch.ones_like(x_var), nats), state


class LaplaceStep(nn.Module):
    """prior_var = (|x|^2 + Sigma_jj) / z, for the root z of that numerator over its local mean. MacKay's noise."""

    def __init__(self, Phi: Operator) -> None:
        super().__init__()
        self.scale, self.weight = column_scales(Phi)  # a column that sees little of its entry says little of the mean

    def forward(self, state: ExactState, fit: Fit, measurement: Measurement) -> tuple[Tensor, Tensor]:
        prior_var = (energy(state.x) + posterior_var(state)) / self.relative_sizes(state)
        return prior_var, (fit.residual_energy / spare_measurements(state, measurement)).clamp_min(1e-12)

    def relative_sizes(self, state: ExactState) -> Tensor:
        sizes = ((energy(state.x) + posterior_var(state)) / self.scale).clamp_min(1e-100).sqrt()
        return sizes * _nearby(self.weight) / _nearby(self.weight * sizes)


def _nearby(values: Tensor) -> Tensor:
    """Weighted sums over each entry's neighbours, and over itself with a weight of 1."""
    return nn.functional.conv1d(values, WINDOW.to(values), padding="same")
