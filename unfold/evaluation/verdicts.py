"""A report's words: what each method knew, and which ones do better than the checkpoint."""

from collections import defaultdict

from unfold.evaluation.contenders import HERE
from unfold.evaluation.metrics import HIGHER_IS_BETTER, MISS
from unfold.evaluation.monte_carlo import Record

CHECKPOINT = "checkpoint"


def who_knew_what(records: list[Record]) -> list[str]:
    labels = defaultdict(list)
    for record in records:
        told, trained = record.knowledge
        parts = [f"trained {trained}"] * bool(trained) + [f"told the true {_listed(told)}"] * bool(told)
        labels[", and ".join(parts) or "given only y and A"].append(record.contender.label)
    return [f"{what[0].upper()}{what[1:]}: {', '.join(names)}." for what, names in labels.items()]


def losses(records: list[Record]) -> list[str]:
    """A line for each method that clearly does better. The checkpoint loses only to one that knows no more."""
    own, lines = records[0], []
    if own.contender.label != CHECKPOINT:
        return []
    metric, depth = own.metrics[0], own.contender.iterations[-1]
    for rival in records[1:]:
        if rival.contender.is_bound or not _does_better(rival, own, metric):
            continue
        label, iterations = rival.contender.label, rival.contender.iterations
        values = [number(interval.value, metric) for interval in rival.intervals(metric)]
        figures = f"{metric} {values[rival.stop]}"
        if iterations[rival.stop] > depth:
            at_depth = f", and {values[iterations.index(depth)]} after {depth}" if depth in iterations else ""
            figures += f" after {iterations[rival.stop]} iterations{at_depth},"
        figures += f" against the network's {number(own.intervals(metric)[-1].value, metric)}"
        if advantage := _advantage(rival, own):
            lines.append(f"Not like with like: {label} does better, but only it is {advantage}: {figures}.")
        else:
            lines.append(f"The network loses to {label}: {figures}.")
    return lines


def number(value: float, metric: str) -> str:
    return f"{value:.2f}" if metric == "nmse_db" else f"{value:.3g}"


def _does_better(rival: Record, own: Record, metric: str) -> bool:
    """By the interval of their difference on the same trials. Miss rates are not paired, so theirs must lie apart."""
    if metric == MISS:
        return rival.intervals(metric)[rival.stop].high < own.intervals(metric)[-1].low
    lead = rival.against_first.intervals("db" if metric == "nmse_db" else "difference")[rival.stop]
    return lead.low > 0 if metric in HIGHER_IS_BETTER else lead.high < 0


def _advantage(rival: Record, own: Record) -> str:
    told = tuple(fact for fact in rival.knowledge.told if fact not in own.knowledge.told)
    trained = rival.knowledge.trained == HERE != own.knowledge.trained
    return " and ".join([f"trained {HERE}"] * trained + [f"told the true {_listed(told)}"] * bool(told))


def _listed(words: tuple[str, ...]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
