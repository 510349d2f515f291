"""A picture of each metric in logging.jsonl that users look at first."""

from pathlib import Path

from suite.telemetry.series import Points

DRAWN = ("reward", "loss", "divergence", "accuracy", "mrr", "kl", "completion_length", "grad_norm")


def draw_curves(curves: dict[str, dict[str, Points]], folder: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    folder.mkdir(exist_ok=True)
    for name in curves.keys() & DRAWN:
        figure = Figure(figsize=(6, 3.2))
        figure.subplots_adjust(bottom=0.15, top=0.95, left=0.14, right=0.97)
        axes = figure.subplots()
        for label, points in curves[name].items():
            axes.plot(*zip(*points, strict=True), ".-" if label == "training" else "o", label=label)
        axes.set(xlabel="step", ylabel=name)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
        axes.legend(loc="best")
        figure.savefig(folder / f"{name}.png", dpi=110)
