"""What the kernels of sequential VAMPire take, on either device."""

import sys
from typing import NamedTuple

from torch import Tensor

from unfold.formulas import Scalar

EPSILON = sys.float_info.epsilon
LEAST_GAP = EPSILON**0.5  # the `least` of `formulas.sites.crossover`


class Sites(NamedTuple):
    """The Gaussian that stands in for the prior in the linear stage: the paper's x~_c and its variances."""

    mean: Tensor  # (batch, snapshots, N)
    var: Tensor  # (batch, 1, N)


class Linear(NamedTuple):
    """The linear stage for the current sites."""

    inverse: Tensor  # C^-1, (batch, M, M)
    residual: Tensor  # y - A site_mean, (batch, snapshots, M)
    s: Tensor | None  # a_j^H C^-1 a_j, (batch, 1, N), if the schedule needs the variances
    by_torch: bool = False  # whether updates have left the kernels, so that one solve asks for the compiler only once


class RuleGains(NamedTuple):
    """Those of `SiteGains` that act inside a pass."""

    temperature: Scalar
    push: Scalar
    var: Scalar
    spread: Scalar
    keep_mean: Scalar
    var_step: Scalar


class RuleArrays(NamedTuple):
    """How one coordinate is updated. The prior is in multiples of `unit`, the RMS of a non-zero."""

    kind: int
    gains: Tensor  # `RuleGains`
    scale: Tensor  # unit, 1 / unit, the log-odds of a non-zero, the prior's largest power
    components: Tensor  # (K, 3): log weight, mean, variance, which are complex if the data are
    table: Tensor  # the VAMPire crossover's
    log_odds_shift: Tensor
