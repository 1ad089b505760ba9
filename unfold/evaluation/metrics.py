"""Metrics with 95% intervals, in memory that does not grow with the number of trials."""

import math
from typing import NamedTuple

import torch
from scipy.special import stdtrit
from torch import Tensor

from unfold.algebra import abs2, energy, in_double
from unfold.errors import require, require_choice
from unfold.evaluation.contenders import Estimate
from unfold.models import Facts
from unfold.problems.source import Batch, Source

Z = 1.96
SUCCESS_DB = -30
FALSE_ALARM_RATE = 1e-3
Scores = tuple[Tensor, Tensor]  # a numerator and a denominator for each trial


class Interval(NamedTuple):
    value: float
    low: float
    high: float


def squared_error(estimate: Estimate, batch: Batch, facts: Facts) -> Scores:
    error = abs2(in_double(estimate.signal - batch.signal)).sum((1, 2))
    return error.nan_to_num(math.inf, math.inf), abs2(in_double(batch.signal)).sum((1, 2))


def successes(estimate: Estimate, batch: Batch, facts: Facts) -> Scores:
    error, power = squared_error(estimate, batch, facts)
    return (error < 10 ** (SUCCESS_DB / 10) * power).double(), (power > 0).double()


def symbol_errors(estimate: Estimate, batch: Batch, facts: Facts) -> Scores:
    """Each entry goes to the nearest symbol. If the number of non-zeros is known, the largest so many are those."""
    assert estimate.x is not None and batch.x is not None
    x, truth = estimate.x.nan_to_num(), batch.x
    if facts.non_zeros is None:
        symbols, missed = truth.new_tensor([0, *facts.prior.means]), 0
    else:
        places = energy(x).topk(facts.non_zeros).indices.expand(-1, x.shape[1], -1)
        x, truth, symbols = x.gather(-1, places), truth.gather(-1, places), truth.new_tensor(facts.prior.means)
        missed = (batch.x != 0).sum((1, 2)) - (truth != 0).sum((1, 2))  # type: ignore[assignment]
    decided = symbols[abs2(x.unsqueeze(-1) - symbols).argmin(-1)]
    errors = ((decided != truth).sum((1, 2)) + missed).double()
    return errors, torch.full_like(errors, batch.x[0].numel())


def exact_supports(estimate: Estimate, batch: Batch, facts: Facts) -> Scores:
    """Whether the K largest entries are the K true non-zeros. For separated sources, only local peaks count."""
    assert estimate.x is not None and batch.x is not None
    spectrum, support = energy(estimate.x).nan_to_num(), energy(batch.x) > 0
    if facts.separated:
        spectrum = spectrum * (spectrum >= torch.nn.functional.max_pool1d(spectrum, 3, 1, 1))
    weakest_true = spectrum.masked_fill(~support, math.inf).amin((1, 2))
    exact = (weakest_true > spectrum.masked_fill(support, 0).amax((1, 2))).double()
    return exact, torch.ones_like(exact)


RATIOS = {"nmse_db": squared_error, "ser": symbol_errors, "success": successes, "exact_support": exact_supports}
HIGHER_IS_BETTER = ("success", "exact_support")
MISS = "miss"


def check_metrics(metrics: list[str], problem: Source) -> None:
    require(metrics, "problem.metrics is empty")
    for metric in metrics:
        require_choice("metric", metric, [*RATIOS, MISS])
        known_support = problem.sparse or metric in ("nmse_db", "success")
        require(known_support, f"{metric} needs signals with a known support: set 'problem.metrics=[nmse_db]'")
    require("ser" not in metrics or not any(problem.facts.prior.variances), "ser needs a discrete prior")


class RatioTally:
    """sum(a) / sum(b) at each iteration, with a 95% interval from Student's t.

    Its variance is the delta method's over independent trials. Trials that share an example or a matrix are not
    independent: they form a cluster, and the variance is then the jackknife's over the clusters.

    A few rare failures often make most of the error, and a small test set may hold none, which no variance can show.
    So a ratio in dB also allows for three more clusters as bad as the `worst` that is known: the rule of three.
    """

    CLUSTERS = 1000  # further ones are merged with these, which keeps the interval valid

    def __init__(self) -> None:
        self.sums: Tensor = torch.zeros(())
        self.trials = 0
        self.by_cluster: Tensor | None = None  # a, b and the number of trials, as (3, iterations, CLUSTERS)
        self.worst: Tensor = torch.zeros(())  # a for one trial, at each iteration

    def add(self, a: Tensor, b: Tensor, clusters: Tensor | None = None) -> None:
        """Both are (iterations, trials), and `clusters` is (trials,)."""
        self.sums = self.sums + torch.stack([a, b, a * a, a * b, b * b]).sum(-1).cpu()
        self.trials += a.shape[-1]
        if clusters is not None:
            if self.by_cluster is None:
                self.by_cluster = torch.zeros(3, len(a), self.CLUSTERS, dtype=a.dtype)
            self.by_cluster.index_add_(2, clusters.cpu() % self.CLUSTERS, torch.stack([a, b, torch.ones_like(a)]).cpu())

    @property
    def clusters(self) -> int:
        return 0 if self.by_cluster is None else int(self.by_cluster[2, 0].count_nonzero())

    def worst_cluster(self) -> Tensor:
        assert self.by_cluster is not None
        a, _, trials = self.by_cluster
        return (a / trials.clamp_min(1)).amax(-1)

    def intervals(self, kind: str) -> list[Interval]:
        """`kind` is "db", "rate" (within 0 and 1) or "difference"."""
        a, b, aa, ab, bb = self.sums
        ratio, count, chances = a / b, self.trials, b
        variance = (aa - 2 * ratio * ab + ratio**2 * bb).clamp_min(0) * count / max(count - 1, 1) / b**2
        if self.by_cluster is not None:
            own_a, own_b, _ = self.by_cluster[..., self.by_cluster[2, 0] > 0]
            count = chances = self.clusters
            without = (a[:, None] - own_a) / (b[:, None] - own_b)
            variance = (count - 1) * without.var(-1, correction=0)
        margin = float(stdtrit(max(count - 1, 1), 0.975)) * variance.sqrt()
        if count < 2 or self.by_cluster is not None:  # all the energy may lie in one cluster
            margin = torch.where(a.isfinite() & b.isfinite() & (margin.isnan() | (count < 2)), math.inf, margin)
        if kind == "db":
            value, margin = 10 * ratio.log10(), (10 / math.log(10) * margin / ratio).nan_to_num(0.0, math.inf)
            unseen = 10 * (1 + 3 * self.worst * self.trials / count / a).log10().nan_to_num(0.0, math.inf)
            bounds = [value, value - margin, value + torch.maximum(margin, unseen)]
        elif kind == "rate":
            bounds = [ratio, *_wilson(ratio, margin, chances)]
        else:
            bounds = [ratio, ratio - margin, ratio + margin]
        return [Interval(*row) for row in torch.stack(bounds, -1).tolist()]


def _wilson(rate: Tensor, margin: Tensor, chances: Tensor | int) -> tuple[Tensor, Tensor]:
    """Wilson's interval, for as many trials as would give this normal margin. With no event, the rule of three."""
    pull = margin**2 / (rate * (1 - rate))
    centre, half = (rate + pull / 2) / (1 + pull), (margin**2 + pull**2 / 4).sqrt() / (1 + pull)
    no_event = (rate == 0) | (rate == 1)
    centre, half = torch.where(no_event, rate, centre), torch.where(no_event, 3 / chances, half)
    return (centre - half).nan_to_num(0.0).clamp_min(0), (centre + half).nan_to_num(1.0).clamp_max(1)


class DetectionTally:
    """Histograms of the estimated energy of idle and of active coordinates, at each iteration."""

    BINS, DECADES = 8000, (-16.0, 4.0)

    def __init__(self, iterations: int) -> None:
        self.counts = torch.zeros(iterations, 2, self.BINS, dtype=torch.float64)

    def add(self, index: int, estimate: Estimate, batch: Batch, facts: Facts) -> None:
        assert estimate.x is not None and batch.x is not None
        low, high = self.DECADES
        level = (energy(estimate.x) / facts.prior.active_power).log10().nan_to_num(low)
        bins = ((level - low) / (high - low) * self.BINS).clamp(0, self.BINS - 1).long()
        places = (bins + self.BINS * (energy(batch.x) > 0)).flatten()
        self.counts[index] += torch.bincount(places, minlength=2 * self.BINS).view(2, -1).cpu()

    def curve(self, index: int) -> tuple[Tensor, Tensor]:
        """The false-alarm and miss rates as the threshold rises."""
        idle, active = self.counts[index].cumsum(-1)
        return 1 - idle / idle[-1], active / active[-1]

    def intervals(self) -> list[Interval]:
        """The miss rate at `FALSE_ALARM_RATE`, with Wilson's interval for that threshold."""
        rows = []
        for index, counts in enumerate(self.counts):
            false_alarms, misses = self.curve(index)
            rate, n = misses[int((false_alarms > FALSE_ALARM_RATE).sum())].item(), max(counts[1].sum().item(), 1)
            centre, margin = rate + Z**2 / (2 * n), Z * math.sqrt(rate * (1 - rate) / n + Z**2 / (4 * n**2))
            rows.append(Interval(rate, max(centre - margin, 0) / (1 + Z**2 / n), (centre + margin) / (1 + Z**2 / n)))
        return rows
