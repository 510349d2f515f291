"""A picture of each metric in logging.jsonl that users look at first."""

from collections.abc import Iterable
from pathlib import Path

from suite.telemetry.journal import Row

_DRAWN = ("reward", "loss", "divergence", "accuracy", "mrr", "kl", "completion_length", "grad_norm")


def draw_curves(rows: Iterable[Row], folder: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    rows = list(rows)
    folder.mkdir(exist_ok=True)
    for name in _DRAWN:
        lines = {
            label: points
            for label, key in (("training", name), ("validation", f"eval_{name}"))
            if (points := [(row["step"], row[key]) for row in rows if row.get(key) is not None])
        }
        if not any(value for points in lines.values() for _, value in points):
            continue
        figure = Figure(figsize=(6, 3.2))
        figure.subplots_adjust(bottom=0.15, top=0.95, left=0.14, right=0.97)
        axes = figure.subplots()
        for label, points in lines.items():
            axes.plot(*zip(*points, strict=True), ".-" if label == "training" else "o", label=label)
        axes.set(xlabel="step", ylabel=name)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
        axes.legend(loc="best")
        figure.savefig(folder / f"{name}.png", dpi=110)
