"""A report's words: what each method knew, and which ones do better than the checkpoint."""

from bisect import bisect_right
from collections import defaultdict

from unfold.evaluation.contenders import CHECKPOINT, HERE
from unfold.evaluation.metrics import HIGHER_IS_BETTER, MISS
from unfold.evaluation.monte_carlo import Record


def who_knew_what(records: list[Record]) -> list[str]:
    labels = defaultdict(list)
    for record in records:
        told, trained = record.contender.told, record.contender.trained
        parts = [f"trained {trained}"] * bool(trained) + [f"told the true {_listed(told)}"] * bool(told)
        labels[", and ".join(parts) or "given only y and A"].append(record.contender.label)
    return [f"{what[0].upper()}{what[1:]}: {', '.join(names)}." for what, names in labels.items()]


def losses(records: list[Record]) -> list[str]:
    """A line for each method that clearly does better. The checkpoint loses only to one that has no advantage."""
    own = records[0]
    if own.contender.label != CHECKPOINT:
        return []
    rivals = [rival for rival in records[1:] if not rival.contender.is_bound]
    return [_verdict(rival, own) for rival in rivals if _does_better(rival, rival.stop, own)]


def number(value: float, metric: str) -> str:
    return f"{value:.2f}" if metric == "nmse_db" else f"{value:.3g}"


def _verdict(rival: Record, own: Record) -> str:
    metric, depth = own.metrics[0], own.contender.iterations[-1]
    label, iterations = rival.contender.label, rival.contender.iterations
    values = [number(interval.value, metric) for interval in rival.intervals(metric)]
    as_deep = min(rival.stop, bisect_right(iterations, depth) - 1)  # -1 if it is first read out later
    theirs, ours = rival.contender, own.contender
    told = tuple(fact for fact in theirs.told if fact not in ours.told)
    advantages = {
        f"is told the true {_listed(told)}": bool(told),
        f"is trained {HERE}": theirs.trained == HERE != ours.trained,
        "needs more iterations": as_deep < 0 or not _does_better(rival, as_deep, own),
    }
    figures = values[rival.stop]
    if as_deep != rival.stop:
        steps = [f"{values[index]} after {iterations[index]}" for index in (rival.stop, as_deep) if index >= 0]
        figures = f"{' and '.join(steps)} iterations"
    figures = f"{metric} {figures}, against the network's {number(own.intervals(metric)[-1].value, metric)}"
    if unlike := [what for what, holds in advantages.items() if holds]:
        return f"Not like with like: {label} does better, but it {' and '.join(unlike)}: {figures}."
    return f"The network loses to {label}: {figures}."


def _does_better(rival: Record, index: int, own: Record) -> bool:
    """By the interval of their difference on the same trials. Miss rates are not paired, so theirs must lie apart."""
    metric = own.metrics[0]
    if metric == MISS:
        return rival.intervals(metric)[index].high < own.intervals(metric)[-1].low
    lead = rival.against_first.intervals("db" if metric == "nmse_db" else "difference")[index]
    return lead.low > 0 if metric in HIGHER_IS_BETTER else lead.high < 0


def _listed(words: tuple[str, ...]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
