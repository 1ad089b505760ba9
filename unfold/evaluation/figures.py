"""Figures fit for a paper, as PDF and PNG."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from unfold.algebra import energy
from unfold.evaluation.metrics import FALSE_ALARM_RATE, SUCCESS_DB, Interval
from unfold.evaluation.monte_carlo import Record
from unfold.evaluation.report import Point
from unfold.files.plots import CEILING_DB, finish_axes, line_style, new_panels, with_legend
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
    figure, panels = new_panels(len(points))
    for axes, point in zip(panels, points):
        metric = point.reference.metrics[0]
        for index, record in enumerate(point.records):
            intervals, iterations = record.intervals(metric), record.contender.iterations
            if len(iterations) == 1:
                axes.axhline(intervals[0].value, **_style(index, record, False))
            else:
                _band(axes, iterations, intervals, index, record)
        if point.state_evolution and metric == "nmse_db":
            curve = point.state_evolution
            axes.plot(range(1, len(curve) + 1), curve, "k:", linewidth=1, label="state evolution")
        lengths = [record.contender.iterations[-1] for record in point.records if len(record.contender.iterations) > 1]
        axes.set_title(", ".join(f"{LABELS.get(key, key)} = {value:g}" for key, value in point.settings.items()))
        finish_axes(axes, "iteration or layer", LABELS[metric], metric)
        if lengths and max(lengths) >= 5 * min(lengths):
            axes.set_xscale("log")
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if max(lengths) <= 500 else (1,)))
            axes.xaxis.set(major_formatter="{x:g}", minor_formatter="")
    return with_legend(figure)


def _by_setting(points: list[Point], key: str) -> Figure:
    figure, (axes,) = new_panels(1)
    points, metric = sorted(points, key=lambda point: point.settings[key]), points[0].reference.metrics[0]
    values = [point.settings[key] for point in points]
    for index, records in enumerate(zip(*(point.records for point in points))):
        _band(axes, values, [record.intervals(metric)[record.stop] for record in records], index, records[0])
    finish_axes(axes, LABELS.get(key, key), LABELS[metric], metric, whole_numbers=False)
    if key in ("kappa", "noise_var") and values[0] > 0:
        axes.set_xscale("log")
    return with_legend(figure)


def _maps(points: list[Point], keys: list[str]) -> Figure:
    """One map per method over a grid of two settings."""
    figure, panels = new_panels(len(points[0].records))
    metric, N = points[0].reference.metrics[0], points[0].reference.facts.N
    keys = sorted(keys, key=lambda key: key != "m")
    across, up = (sorted({point.settings[key] for point in points}) for key in keys)
    values = np.full((len(panels), len(up), len(across)), np.nan)
    for point in points:
        cell = up.index(point.settings[keys[1]]), across.index(point.settings[keys[0]])
        values[:, cell[0], cell[1]] = [record.intervals(metric)[record.stop].value for record in point.records]
    values = np.minimum(values, CEILING_DB)
    unit, xlabel = (N, "M / N") if keys[0] == "m" else (1, LABELS.get(keys[0], keys[0]))
    for axes, record, grid in zip(panels, points[0].records, values):
        image = axes.pcolormesh(np.divide(across, unit), up, grid, vmin=values.min(), vmax=values.max())
        axes.set(title=record.contender.label, xlabel=xlabel, ylabel=LABELS.get(keys[1], keys[1]))
    figure.colorbar(image, ax=panels, label=LABELS[metric])
    return figure


def _detection(point: Point) -> Figure:
    figure, (axes,) = new_panels(1)
    for index, record in enumerate(point.records):
        if record.detection is not None and not record.contender.is_bound:
            axes.plot(*record.detection.curve(record.stop), **_style(index, record, False))
    axes.set(xscale="log", yscale="log", xlabel="false-alarm rate", ylabel="miss rate")
    axes.grid(alpha=0.3)
    return with_legend(figure)


def _spectrum(point: Point) -> Figure:
    """The estimated power against angle for the first test vector."""
    figure, (axes,) = new_panels(1)
    truth = energy(point.reference.first_signal[None]).flatten()
    angles = grid_angles(len(truth))
    for index, record in enumerate(point.records):
        if not record.contender.is_bound:
            power = 10 * (energy(record.first_estimates[record.stop][None]).flatten() + 1e-9).log10()
            axes.plot(angles, power, **_style(index, record, False))
    axes.plot(angles[truth > 0], 10 * truth[truth > 0].log10(), "kx", label="true sources")
    axes.set(xlabel="angle (degrees)", ylabel="power (dB)", ylim=(-60, None))
    axes.grid(alpha=0.3)
    return with_legend(figure)


def _style(index: int, record: Record, marked: bool = True) -> dict[str, Any]:
    bound = {"color": "black", "linestyle": "--", "linewidth": 1}
    return {"label": record.contender.label} | (bound if record.contender.is_bound else line_style(index, marked))


def _band(axes: Axes, places: Sequence[float], intervals: list[Interval], index: int, record: Record) -> None:
    value, low, high = np.minimum(np.array(intervals), 100).T
    style = _style(index, record)
    spacing = 0.06 if len(places) > 25 else 1
    axes.plot(places, value, markevery=spacing, zorder=3 - index / 100, **style)
    axes.fill_between(places, low, high, color=style["color"], alpha=0.2, linewidth=0)
