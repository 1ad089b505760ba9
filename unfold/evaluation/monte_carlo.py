"""Running every contender on the same fresh vectors, a batch at a time."""

import time
from collections import defaultdict

import torch
from torch import Tensor
from tqdm import tqdm

from unfold.evaluation.contenders import Contender
from unfold.evaluation.metrics import HIGHER_IS_BETTER, MISS, RATIOS, DetectionTally, Interval, RatioTally, Scores
from unfold.machine.memory import available_memory, chunk_size, require_memory
from unfold.problems.source import Batch, Source

DIVERGED = 100  # times the signals' mean energy, as a squared error
MATRICES = 30  # the fewest batches, where each has a matrix of its own


class Record:
    """What is known of one contender, at each of its iterations."""

    def __init__(self, contender: Contender, problem: Source) -> None:
        self.contender, self.facts, self.metrics = contender, problem.facts, problem.config.metrics
        count = len(contender.iterations)
        self.ratios: dict[str, RatioTally] = defaultdict(RatioTally)
        self.paired: dict[tuple[str, bool], RatioTally] = defaultdict(RatioTally)  # by metric and "same iteration"
        self.against_first = RatioTally()  # by the first metric, against the first contender's last iteration
        self.detection = DetectionTally(count) if MISS in self.metrics else None
        self.diverged, self.seconds = torch.zeros(count, dtype=torch.long), torch.zeros(count, dtype=torch.float64)
        self.multiplications = torch.zeros_like(self.seconds)  # like the seconds, of all trials up to each iteration
        self.trials = 0
        self.stop = count - 1  # the index of the iteration that it is judged at
        self.first_signal = torch.zeros(0)  # with its estimates, to draw as an example
        self.first_estimates: list[Tensor] = []

    def add(self, batch: Batch, clusters: Tensor | None) -> dict[str, Scores]:
        """Run on `batch`, and return the scores of each metric as (iterations, trials)."""
        y, N = batch.measurement.y, batch.measurement.operator.N
        own_matrix = 0 if batch.measurement.operator.shared else 6 * y.shape[-1] * N  # its copies and factors
        cost = (max(self.contender.workspace(y.shape[-1], N), own_matrix) + 16 * y.shape[1] * N) * y.dtype.itemsize
        size = chunk_size(cost, y.device, f"one vector of a {y.shape[-1]}x{N} problem with {self.contender.label}")
        parts = [self._run(batch.rows(slice(first, first + size))) for first in range(0, len(y), size)]
        scores = {}
        for metric in parts[0]:
            a, b = torch.cat([part[metric] for part in parts], -1)
            self.ratios[metric].add(a, b, clusters)
            scores[metric] = a, b
        error, power = scores["nmse_db"]
        self.diverged += (error > DIVERGED * power.mean()).sum(-1).cpu()
        self.first_signal = self.first_signal if self.trials else batch.signal[0].to("cpu", copy=True)
        self.trials += len(y)
        return scores

    def _run(self, batch: Batch) -> dict[str, Tensor]:
        scores, elapsed, started = defaultdict(list), 0.0, _now(batch)
        for index, estimate in enumerate(self.contender.estimates(batch)):
            elapsed += _now(batch) - started
            self.seconds[index] += elapsed
            self.multiplications[index] += float(estimate.multiplications) * len(batch.signal)
            for metric in {"nmse_db", *self.metrics} - {MISS}:
                scores[metric].append(torch.stack(RATIOS[metric](estimate, batch, self.facts)))
            if self.detection is not None:
                self.detection.add(index, estimate, batch, self.facts)
            if index == len(self.first_estimates):
                self.first_estimates.append(estimate.signal[0].to("cpu", copy=True))
            started = _now(batch)
        return {metric: torch.stack(rows, 1) for metric, rows in scores.items()}

    def compare(
        self, scores: dict[str, Scores], reference: "Record", others: dict[str, Scores], clusters: Tensor | None
    ) -> None:
        """Tally the differences from `reference` on the same trials: at the same iteration, and at its last."""
        for same in (True, False):
            rows = reference.indices_for(self.contender.iterations, same)
            for metric in scores:
                self.paired[metric, same].add(*_paired(metric, scores, others, rows), clusters)

    def indices_for(self, iterations: list[int], same: bool) -> list[int]:
        own = {iteration: index for index, iteration in enumerate(self.contender.iterations)}
        return [own.get(iteration, -1) if same else -1 for iteration in iterations]

    def intervals(self, metric: str) -> list[Interval]:
        if metric == MISS and self.detection is not None:
            return self.detection.intervals()
        return self.ratios[metric].intervals("db" if metric == "nmse_db" else "rate")

    def best(self) -> int:
        """The index of the best iteration by the first metric, and then by NMSE."""
        sign = -1 if self.metrics[0] in HIGHER_IS_BETTER else 1
        pairs = zip(self.intervals(self.metrics[0]), self.intervals("nmse_db"))
        ranks = [(sign * first.value, nmse.value) for first, nmse in pairs]
        return ranks.index(min(ranks))


@torch.no_grad()
def simulate(
    problem: Source,
    contenders: list[Contender],
    stream: str,
    trials: int,
    device: torch.device,
    reference: int = 0,
    errors: int | None = None,
    bar: tqdm | None = None,
) -> list[Record]:
    """Up to `trials` vectors; fewer once every method has made `errors` symbol errors at its last iteration."""
    records, metric = [Record(contender, problem) for contender in contenders], problem.config.metrics[0]
    size = batch_size(problem, sum(len(contender.iterations) for contender in contenders), trials, device)
    for round, batch in enumerate(problem.batches(stream, trials, size, device)):
        clusters = batch.example
        if clusters is None and problem.matrix_per_batch:
            clusters = torch.full((len(batch.signal),), round)
        anchors = {index: records[index].add(batch, clusters) for index in {0, reference}}
        for index, record in enumerate(records):
            scores = anchors.get(index) or record.add(batch, clusters)
            if index != reference:
                record.compare(scores, records[reference], anchors[reference], clusters)
            if metric != MISS:
                last = [-1] * len(record.contender.iterations)
                record.against_first.add(*_paired(metric, scores, anchors[0], last), clusters)
        if bar is not None:
            bar.update(len(batch.signal))
        if errors and all(r.ratios["ser"].sums[0, -1] >= errors for r in records if not r.contender.is_bound):
            break
    return records


def batch_size(problem: Source, read_outs: int, trials: int, device: torch.device) -> int:
    """Vectors to draw at once. The draws depend on it, so it follows the free memory only when that is short."""
    facts = problem.facts
    numbers = facts.N * (16 * facts.snapshots + (0 if facts.fixed_matrix else 2 * facts.M))
    size = min(2**16, 2**30 // numbers) if device.type == "cuda" else min(1000, 2**24 // numbers)
    if problem.matrix_per_batch:
        size = min(size, trials // MATRICES)
    cost = numbers * (8 if facts.is_complex else 4) + 128 * read_outs  # the batch, and its scores
    require_memory(cost, f"one vector of a {facts.M}x{facts.N} problem", device)
    free = available_memory(str(device))
    while size > 1 and min(size, trials) * cost > free // 2:
        size //= 2
    return max(size, 1)


def _paired(metric: str, scores: dict[str, Scores], others: dict[str, Scores], rows: list[int]) -> Scores:
    """Scores whose ratio is the difference from those `rows` of the others: for the NMSE, the ratio of the errors."""
    (a, b), other = scores[metric], others[metric][0][rows]
    return (a, other) if metric == "nmse_db" else (a - other, b)


def _now(batch: Batch) -> float:
    if batch.signal.is_cuda:
        torch.cuda.synchronize(batch.signal.device)
    return time.perf_counter()
