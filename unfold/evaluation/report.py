"""A report's tables: results.csv, paired.csv, summary.csv and the one in the terminal."""

import csv
import io
import math
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tabulate import tabulate

from unfold.evaluation.metrics import Interval, RatioTally
from unfold.evaluation.monte_carlo import Record
from unfold.evaluation.verdicts import losses, number, who_knew_what
from unfold.files.writing import atomic_write

Row = dict[str, Any]


class Point(NamedTuple):
    """The outcome at one point of a sweep."""

    settings: dict[str, float]
    records: list[Record]
    reference: Record
    state_evolution: list[float]


@dataclass
class Report:
    """The rows of the three tables, as dictionaries, and the folder that holds them and the figures."""

    folder: Path
    results: list[Row]
    paired: list[Row]
    summary: list[Row]

    def value(self, method: str, metric: str = "nmse_db", iteration: int | None = None, **point: float) -> float:
        """One figure: at an iteration, or at the method's stopping point. `point` picks a point of the sweep."""
        wanted = {"method": method, "metric": metric, **point} | ({} if iteration is None else {"iteration": iteration})
        rows = [row for row in (self.summary if iteration is None else self.results) if wanted.items() <= row.items()]
        if len(rows) != 1:
            raise KeyError(f"{len(rows)} rows match {wanted}")
        return rows[0]["value"]


def extend_report(report: Report, point: Point, target_db: float | None) -> None:
    """Add one point's rows and write the tables, so that a stopped sweep keeps what it has finished."""
    report.results += [row | point.settings for row in _results(point)]
    report.paired += [row | point.settings for row in _paired(point)]
    report.summary += [row | point.settings for row in _summary(point, target_db)]
    for name, rows in (("results", report.results), ("paired", report.paired), ("summary", report.summary)):
        if rows:
            _write_table(report.folder / f"{name}.csv", rows)


def _write_table(path: Path, rows: list[Row]) -> None:
    """Windows cannot replace a file that a spreadsheet has open. The rows then go to a numbered one beside it."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([rows[0].keys(), *(row.values() for row in rows)])
    spares = [path.with_stem(f"{path.stem}-{k}") for k in range(2, 10)]
    for target in (path, *spares):
        try:
            with atomic_write(target) as file:
                file.write(text.getvalue().encode())
            break
        except PermissionError:
            if target == spares[-1]:
                raise
    for stale in set(spares) - {target}:
        with suppress(PermissionError):
            stale.unlink(missing_ok=True)
    if target != path:
        print(f"{path} is open in another program, so its newest rows are in {target.name}.", file=sys.stderr)


def _row(method: str, iteration: int, metric: str, interval: tuple[float, ...], trials: int) -> Row:
    bounds = {name: float(f"{bound:.6g}") for name, bound in zip(Interval._fields, interval)}
    return {"method": method, "iteration": iteration, "metric": metric, **bounds, "trials": trials}


def _results(point: Point) -> list[Row]:
    rows = [
        _row(record.contender.label, iteration, metric, interval, record.trials)
        for record in point.records
        for metric in record.metrics
        for iteration, interval in zip(record.contender.iterations, record.intervals(metric))
    ]
    return rows + [_row("state_evolution", t, "nmse_db", (v, v, v), 0) for t, v in enumerate(point.state_evolution, 1)]


def _paired(point: Point) -> list[Row]:
    rows, reference = {}, point.reference.contender
    for record in point.records:
        label, iterations = record.contender.label, record.contender.iterations
        for (metric, same), tally in sorted(record.paired.items()):
            intervals = tally.intervals("db" if metric == "nmse_db" else "difference")
            for iteration, index, interval in zip(iterations, point.reference.indices_for(iterations, same), intervals):
                against = {"reference": reference.label, "reference_iteration": reference.iterations[index]}
                row = _row(label, iteration, metric, interval, record.trials) | against
                rows[label, metric, iteration, reference.iterations[index]] = row
    return list(rows.values())


def _summary(point: Point, target_db: float | None) -> list[Row]:
    if target_db is None:  # the whole decibel 2 to 3 dB short of the best that any method reaches
        methods = [record for record in point.records if not record.contender.is_bound]
        best = min(nmse.value for record in methods for nmse in record.intervals("nmse_db"))
        target_db = math.ceil(best) + 2 if math.isfinite(best) else 0
    rows = []
    for record in point.records:
        contender, stop, trials = record.contender, record.stop, record.trials
        reached = [index for index, nmse in enumerate(record.intervals("nmse_db")) if nmse.value <= target_db]
        cost: Row = dict.fromkeys(("iterations_to_target", "multiplications_to_target", "microseconds_to_target"))
        if reached and not contender.is_bound:
            cost["iterations_to_target"] = contender.iterations[reached[0]] or None
            cost["multiplications_to_target"] = round(record.multiplications[reached[0]].item() / trials) or None
            cost["microseconds_to_target"] = round(1e6 * record.seconds[reached[0]].item() / trials, 3)
        extra = {"diverged": int(record.diverged.max()), "target_db": target_db, **cost}
        extra |= {"told": " ".join(contender.told), "trained": contender.trained}
        for metric in record.metrics:
            row = _row(contender.label, contender.iterations[stop], metric, record.intervals(metric)[stop], trials)
            rows.append(row | extra)
    return rows


def terminal_table(point: Point, target_db: float | None) -> str:
    """Each method at a few iterations and at its stopping point, with what it costs to reach the target."""
    metrics, summary = point.reference.metrics, _summary(point, target_db)
    every = sorted({iteration for record in point.records for iteration in record.contender.iterations} - {0})
    shown: list[int] = [iteration for iteration in (1, 2, 3, 5, 10, 20) if iteration in every]
    shown = shown if 1 in shown and 2 in shown else [t for t in (25, 50, 100, 200, 300, 400) if t in every]
    table = []
    for record in point.records:
        own = [row for row in summary if row["method"] == record.contender.label]
        curve = dict(zip(record.contender.iterations, record.intervals(metrics[0])))
        cells = [number(curve[t].value, metrics[0]) if t in curve else None for t in shown]
        cells += [own[0]["iteration"] or None]
        cells += [_with_interval(row) for row in own]
        multiplications, microseconds = own[0]["multiplications_to_target"], own[0]["microseconds_to_target"]
        costs = [multiplications and f"{multiplications / 1e6:.3g}", microseconds and f"{microseconds:.3g}"]
        table.append([record.contender.label, *cells, own[0]["diverged"], *costs])
    headers = ["method", *map(str, shown), "stop", *metrics, "diverged", "M mult.", "us"]
    clusters = point.reference.ratios["nmse_db"].clusters
    kind = "held-out examples" if point.reference.facts.test_examples else "matrices"
    over = f" over {clusters:,}{' groups of' * (clusters == RatioTally.CLUSTERS)} {kind}" if clusters else ""
    where = "".join(f", {key} = {value:g}" for key, value in point.settings.items())
    alignment = ["left"] + ["right"] * (len(headers) - 1)
    lines = [
        f"{metrics[0]} by iteration on {point.reference.trials:,} vectors{where}",
        tabulate(table, headers, missingval="-", disable_numparse=True, colalign=alignment),
        f"A classical solver's stop is chosen on validation data. +- is a 95% interval{over}.",
        f"The last two columns are the cost per vector of reaching {summary[0]['target_db']:g} dB.",
    ]
    return "\n".join(lines + who_knew_what(point.records) + losses(point.records))


def _with_interval(row: Row) -> str:
    up, down = row["high"] - row["value"], row["value"] - row["low"]
    value, above, below = (number(part, row["metric"]) for part in (row["value"], up, down))
    return f"{value} +-{above}" if math.isclose(up, down, rel_tol=0.1) else f"{value} +{above} -{below}"
