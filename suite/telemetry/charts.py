"""Line charts, drawn by matplotlib for the report and for images/. Importing this takes half a second or more."""

import io
from pathlib import Path
from typing import Any

import matplotlib.style
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from suite.telemetry.curves import Chart
from suite.telemetry.series import thinned

_OWN_STYLE = {
    "font.size": 8,
    "text.parse_math": False,
    "svg.fonttype": "none",  # text stays text
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.edgecolor": "none",
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-4, 5),
    "grid.color": "#e6e9ed",
    "lines.linewidth": 1.1,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
} | dict.fromkeys(("xtick.color", "ytick.color", "axes.labelcolor"), "#5b6575")
_STYLE: Any = ["default", _OWN_STYLE]  # whatever the user's matplotlibrc says


def svg(chart: Chart, colours: dict[str, str], x_label: str) -> str:
    """The content of an `<svg viewBox="0 0 252 117">`."""
    with matplotlib.style.context(_STYLE), io.StringIO() as file:
        _draw(chart, colours, x_label, inches=(3.5, 1.625)).savefig(file, format="svg")
        document = file.getvalue()
    return document[document.index("<g ") : document.rindex("</svg>")]


def save_png(chart: Chart, colours: dict[str, str], path: Path) -> None:
    with matplotlib.style.context(_STYLE):
        figure = _draw(chart, colours, "step", inches=(4.5, 2.4))
        figure.axes[0].set_ylabel(path.stem)
        figure.axes[0].legend()
        figure.savefig(path, dpi=150)


def ticks(end: float) -> list[float]:
    """Round values from 0 to `end`."""
    return [tick for tick in MaxNLocator(8, steps=[1, 2, 5, 10]).tick_values(0, end) if 0 <= tick <= end]


def _draw(chart: Chart, colours: dict[str, str], x_label: str, inches: tuple[float, float]) -> Figure:
    figure = Figure(figsize=inches)
    axes = figure.add_axes((0.16, 0.23, 0.81, 0.67))
    for label, points in chart.lines.items():
        x, y = zip(*thinned(points), strict=True)
        marker = "." if len(points) <= 20 else ""
        dashes = "--" if label == "validation" else "-"
        axes.plot(x, y, marker=marker, linestyle=dashes, color=colours[label], label=label)
        if label in chart.bands:
            below, above = ([y for _, y in thinned(edge)] for edge in chart.bands[label])
            axes.fill_between(x, below, above, color=colours[label], alpha=0.15, linewidth=0)
    if x_label != "step":
        axes.set_ylim(0, axes.dataLim.ymax * 1.05 or 1)  # a level of the hardware, whose noise must look small
    axes.set_xlim(left=0)
    axes.set_xlabel(x_label, labelpad=1)
    axes.locator_params(nbins=5, steps=[1, 2, 5, 10])
    axes.locator_params("x", integer=x_label == "step")
    return figure
