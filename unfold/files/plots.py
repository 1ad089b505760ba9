"""The look that the figures of runs and reports share."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#882255", "#999933", "#332288", "#888888"]
MARKERS = "osD^vP<>X*"
CEILING_DB = 5  # a diverging solver leaves the plot here


def new_panels(count: int) -> tuple[Figure, list[Axes]]:
    columns = count if count <= 3 else math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(1.2 + 4 * columns, 0.4 + 3.4 * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def line_style(index: int, marked: bool = True) -> dict[str, Any]:
    marker = MARKERS[index % 10] if marked else ""
    return {"color": COLOURS[index % 10], "marker": marker, "markersize": 3.5, "linewidth": 1.3}


def finish_axes(axes: Axes, xlabel: str, ylabel: str, metric: str, whole_numbers: bool = True) -> None:
    axes.set(xlabel=xlabel, ylabel=ylabel)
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


def with_legend(figure: Figure) -> Figure:
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    return figure


def curves_figure(curves: dict[str, list[float]]) -> Figure:
    """NMSE in dB by layer."""
    figure, (axes,) = new_panels(1)
    for index, (label, values) in enumerate(curves.items()):
        axes.plot(range(1, len(values) + 1), values, label=label, **line_style(index))
    finish_axes(axes, "layer", "NMSE (dB)", "nmse_db")
    return with_legend(figure)
