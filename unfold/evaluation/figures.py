"""Figures fit for a paper, as PDF and PNG."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator

from unfold.algebra import energy
from unfold.evaluation.metrics import FALSE_ALARM_RATE, SUCCESS_DB, Interval
from unfold.evaluation.monte_carlo import Record
from unfold.evaluation.report import Point
from unfold.operators.dictionaries import grid_angles

LABELS = {
    "nmse_db": "NMSE (dB)",
    "ser": "symbol error ratio",
    "success": f"share of vectors below {SUCCESS_DB} dB",
    "exact_support": "share of exact supports",
    "miss": f"miss rate at a false-alarm rate of {FALSE_ALARM_RATE:g}",
    "snr_db": "SNR (dB)",
    "noise_var": "noise variance",
    "kappa": "condition number",
    "m": "measurements M",
}
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#882255", "#999933", "#332288", "#888888"]
MARKERS = "osD^vP<>X*"
CEILING_DB = 5  # a diverging solver leaves the plot here


def curves_figure(curves: dict[str, list[float]]) -> Figure:
    """NMSE in dB by layer."""
    figure, (axes,) = _panels(1)
    for index, (label, values) in enumerate(curves.items()):
        axes.plot(range(1, len(values) + 1), values, label=label, **_style(index))
    _finish(axes, "layer", "nmse_db")
    return _with_legend(figure)


def draw_report(points: list[Point], plot: str, folder: Path) -> None:
    keys, first = list(points[0].settings), points[0]
    if not keys or plot == "iteration":
        figures = {"figure": _by_iteration(points)}
    else:
        figures = {"figure": _by_setting(points, keys[0]) if len(keys) == 1 else _maps(points, keys)}
    if first.reference.detection is not None:
        figures["detection"] = _detection(first)
    if first.reference.facts.separated:
        figures["spectrum"] = _spectrum(first)
    for name, figure in figures.items():
        for suffix in ("pdf", "png"):
            figure.savefig(folder / f"{name}.{suffix}", dpi=200, bbox_inches="tight")


def _by_iteration(points: list[Point]) -> Figure:
    figure, panels = _panels(len(points))
    for axes, point in zip(panels, points):
        metric = point.reference.metrics[0]
        for index, record in enumerate(point.records):
            intervals, iterations = record.intervals(metric), record.contender.iterations
            if len(iterations) == 1:
                axes.axhline(intervals[0].value, label=record.contender.label, **_style(index, record, False))
            else:
                _band(axes, iterations, intervals, index, record)
        if point.state_evolution and metric == "nmse_db":
            curve = point.state_evolution
            axes.plot(range(1, len(curve) + 1), curve, "k:", linewidth=1, label="state evolution")
        lengths = [record.contender.iterations[-1] for record in point.records if len(record.contender.iterations) > 1]
        axes.set_title(", ".join(f"{LABELS.get(key, key)} = {value:g}" for key, value in point.settings.items()))
        _finish(axes, "iteration or layer", metric)
        if lengths and max(lengths) >= 5 * min(lengths):
            axes.set_xscale("log")
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if max(lengths) <= 500 else (1,)))
            axes.xaxis.set(major_formatter="{x:g}", minor_formatter="")
    return _with_legend(figure)


def _by_setting(points: list[Point], key: str) -> Figure:
    figure, (axes,) = _panels(1)
    points, metric = sorted(points, key=lambda point: point.settings[key]), points[0].reference.metrics[0]
    values = [point.settings[key] for point in points]
    for index, records in enumerate(zip(*(point.records for point in points))):
        _band(axes, values, [record.intervals(metric)[record.stop] for record in records], index, records[0])
    _finish(axes, LABELS.get(key, key), metric, whole_numbers=False)
    if key in ("kappa", "noise_var") and values[0] > 0:
        axes.set_xscale("log")
    return _with_legend(figure)


def _maps(points: list[Point], keys: list[str]) -> Figure:
    """One map per method over a grid of two settings."""
    figure, panels = _panels(len(points[0].records))
    metric, N = points[0].reference.metrics[0], points[0].reference.facts.N
    keys = sorted(keys, key=lambda key: key != "m")
    across, up = (sorted({point.settings[key] for point in points}) for key in keys)
    values = np.full((len(panels), len(up), len(across)), np.nan)
    for point in points:
        cell = up.index(point.settings[keys[1]]), across.index(point.settings[keys[0]])
        values[:, cell[0], cell[1]] = [record.intervals(metric)[record.stop].value for record in point.records]
    values = np.minimum(values, CEILING_DB)
    for axes, record, grid in zip(panels, points[0].records, values):
        image = axes.pcolormesh(
            np.divide(across, N if keys[0] == "m" else 1), up, grid, vmin=values.min(), vmax=values.max()
        )
        xlabel = "M / N" if keys[0] == "m" else LABELS.get(keys[0], keys[0])
        axes.set(title=record.contender.label, xlabel=xlabel, ylabel=LABELS.get(keys[1], keys[1]))
    figure.colorbar(image, ax=panels, label=LABELS[metric])
    return figure


def _detection(point: Point) -> Figure:
    figure, (axes,) = _panels(1)
    for index, record in enumerate(point.records):
        if record.detection is not None and not record.contender.is_bound:
            curve = record.detection.curve(record.stop)
            axes.plot(*curve, label=record.contender.label, **_style(index, record, False))
    axes.set(xscale="log", yscale="log", xlabel="false-alarm rate", ylabel="miss rate")
    axes.grid(alpha=0.3)
    return _with_legend(figure)


def _spectrum(point: Point) -> Figure:
    """The estimated power against angle for the first test vector."""
    figure, (axes,) = _panels(1)
    truth = energy(point.reference.first_signal[None]).flatten()
    angles = grid_angles(len(truth))
    for index, record in enumerate(point.records):
        if not record.contender.is_bound:
            power = 10 * (energy(record.first_estimates[record.stop][None]).flatten() + 1e-9).log10()
            axes.plot(angles, power, label=record.contender.label, **_style(index, record, False))
    axes.plot(angles[truth > 0], 10 * truth[truth > 0].log10(), "kx", label="true sources")
    axes.set(xlabel="angle (degrees)", ylabel="power (dB)", ylim=(-60, None))
    axes.grid(alpha=0.3)
    return _with_legend(figure)


def _panels(count: int) -> tuple[Figure, list[Axes]]:
    columns = count if count <= 3 else math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(1.2 + 4 * columns, 0.4 + 3.4 * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def _style(index: int, record: Record | None = None, marked: bool = True) -> dict[str, Any]:
    if record is not None and record.contender.is_bound:
        return {"color": "black", "linestyle": "--", "linewidth": 1}
    marker = MARKERS[index % 10] if marked else ""
    return {"color": COLOURS[index % 10], "marker": marker, "markersize": 3.5, "linewidth": 1.3}


def _band(axes: Axes, places: Sequence[float], intervals: list[Interval], index: int, record: Record) -> None:
    value, low, high = np.minimum(np.array(intervals), 100).T
    style = _style(index, record)
    spacing = 0.06 if len(places) > 25 else 1
    axes.plot(places, value, label=record.contender.label, markevery=spacing, zorder=3 - index / 100, **style)
    axes.fill_between(places, low, high, color=style["color"], alpha=0.2, linewidth=0)


def _finish(axes: Axes, xlabel: str, metric: str, whole_numbers: bool = True) -> None:
    axes.set(xlabel=xlabel, ylabel=LABELS[metric])
    if whole_numbers:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    values = np.concatenate([np.asarray(line.get_ydata(), float) for line in axes.lines])
    if metric in ("ser", "miss") and (values > 0).any():
        axes.set_yscale("log", nonpositive="clip")  # a band that starts at 0 reaches the bottom edge
        for line in axes.lines:  # and a rate of 0 has no point
            line.set_ydata(np.ma.masked_less_equal(np.asarray(line.get_ydata(), float), 0).filled(np.nan))
    elif metric == "nmse_db" and values.max() > CEILING_DB > values.min() > -math.inf:
        axes.set_ylim(values.min() - 1, CEILING_DB)
    axes.grid(alpha=0.3, which="both")


def _with_legend(figure: Figure) -> Figure:
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    return figure
