"""Which logged metrics share a chart, and in which order a page shows them."""

import re
from dataclasses import dataclass, field

from suite.telemetry.series import Metric, Points, parse

MAIN = ("reward", "loss", "divergence", "accuracy", "mrr", "kl", "completion_length", "grad_norm")
SECTIONS = ("Curves", "By task", "Time and memory")
_MEASURED = re.compile(r"(time|background|idle_share)/.+|(\w+_)?time|\w+_(memory_gib|bytes|per_second)|mfu")
_MOST_LINES = 8


@dataclass
class Chart:
    title: str
    lines: dict[str, Points] = field(default_factory=dict)
    bands: dict[str, tuple[Points, Points]] = field(default_factory=dict)  # below and above a line


def section_of(metric: Metric) -> str:
    if metric.task:
        return "By task"
    return "Time and memory" if _MEASURED.fullmatch(metric.name) else "Curves"


def in_order(curves: dict[str, Points]) -> dict[str, Metric]:
    """The logged names with their parts, the main ones first. Standard errors have no curve of their own."""
    metrics = {key: parse(key, curves) for key in curves if not (key.endswith("_stderr") and key[:-7] in curves)}

    def place(key: str) -> tuple[object, ...]:
        name, split, task = metrics[key]
        first = MAIN.index(name) if name in MAIN else len(MAIN)
        with_numbers = [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]
        return first, with_numbers, split != "training", split != "validation", split, task or ""

    return {key: metrics[key] for key in sorted(metrics, key=place)}


def of_one_run(curves: dict[str, Points]) -> tuple[dict[str, list[Chart]], list[str]]:
    """Each section's charts, and the titles of those that are left out because all their values are 0."""
    sections: dict[str, list[Chart]] = {name: [] for name in SECTIONS}
    open_charts: dict[str, Chart] = {}
    for key, metric in in_order(curves).items():
        title, label = _chart_and_line(metric)
        if title not in open_charts or len(open_charts[title].lines) == _MOST_LINES:
            open_charts[title] = Chart(title)
            sections[section_of(metric)].append(open_charts[title])
        open_charts[title].lines[label] = points = curves[key]
        if errors := dict(curves.get(f"{key}_stderr", ())):
            below, above = ([(x, y + sign * errors.get(x, 0)) for x, y in points] for sign in (-1, 1))
            open_charts[title].bands[label] = below, above
    zeros = [chart.title for charts in sections.values() for chart in charts if is_zero(chart)]
    return {name: [chart for chart in charts if not is_zero(chart)] for name, charts in sections.items()}, zeros


def is_zero(chart: Chart) -> bool:
    return not any(y for points in chart.lines.values() for _, y in points)


def last_validation(curves: dict[str, Points]) -> tuple[float, dict[str, dict[str, str]]] | None:
    """Its step, and the values as text: by metric, then by set."""
    metrics = {
        key: metric
        for key, metric in in_order(curves).items()
        if metric.split != "training" and section_of(metric) != "Time and memory"
    }
    if not metrics:
        return None
    step = max(curves[key][-1][0] for key in metrics)
    table: dict[str, dict[str, str]] = {}
    for key, (name, split, task) in sorted(metrics.items(), key=lambda item: item[1].task or ""):
        if curves[key][-1][0] == step:
            error = dict(curves.get(f"{key}_stderr", ())).get(step)
            text = f"{curves[key][-1][1]:.4g}" + ("" if error is None else f" ± {error:.2g}")
            table.setdefault(f"{task}: {name}" if task else name, {})[split] = text
    return step, table


def _chart_and_line(metric: Metric) -> tuple[str, str]:
    if metric.task:
        return f"{metric.name}, {metric.split}", metric.task
    family, slash, member = metric.name.partition("/")
    if slash and section_of(metric) == "Time and memory":
        return f"{family}/*", member
    return metric.name, metric.split
