"""What the kernels of sequential VAMPire take, on either device, and the numbers that they share with its layer."""

from typing import NamedTuple

from torch import Tensor

VAMPIRE, KEEP, ABS, BOUNDED = range(4)  # the kinds of crossover
VAR_FLOOR = 1e-8  # of the posterior variance, as in the paper, in multiples of a non-zero's power
TABLE_RANGE = (-18.0, 9.0)  # of log(r_var / power)
TABLE_SIZE = 4096
LEAST_RATIO = 0.55  # of a bounded site's variance to r_var, in multiples of VAMPire's factor
NEGATIVE_WEIGHT = 0.1  # what a bounded site keeps of the magnitude of a negative precision
REACH = 2.0  # of a bounded site's mean from x, in multiples of the RMS of the prior's strongest component


class Sites(NamedTuple):
    """The Gaussian that stands in for the prior in the linear stage: the paper's x~_c and its variances."""

    mean: Tensor  # (batch, snapshots, N)
    var: Tensor  # (batch, 1, N)


class Linear(NamedTuple):
    """The linear stage for the current sites."""

    inverse: Tensor  # C^-1, (batch, M, M)
    residual: Tensor  # y - A site_mean, (batch, snapshots, M)
    s: Tensor | None  # a_j^H C^-1 a_j, (batch, 1, N), if the schedule needs the variances


class RuleArrays(NamedTuple):
    """How one coordinate is updated. The prior is in multiples of `unit`, the RMS of a non-zero."""

    kind: int
    gains: Tensor  # temperature, push, var, spread, keep_mean, var_step
    scale: Tensor  # unit, 1 / unit, the log-odds of a non-zero, the prior's largest power
    components: Tensor  # (K, 3): log weight, mean, variance
    table: Tensor  # the VAMPire crossover's
    log_odds_shift: Tensor
