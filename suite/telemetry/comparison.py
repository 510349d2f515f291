"""One page that compares runs. Those that differ only in their seed form a group, whose curves are averaged."""

import collections
import statistics
from collections.abc import Callable, Mapping
from pathlib import Path

from suite.common.errors import ConfigError
from suite.common.json_log import JsonlLog, LogRow, replace_text
from suite.telemetry import charts, curves, pages, series
from suite.telemetry.curves import Chart
from suite.telemetry.differences import differences, names, shortened
from suite.telemetry.series import Metric, Points

_RESULTS = ("reward", "loss", "divergence", "accuracy", "mrr", "pass@1")
_MOST_RESULTS = 6
_MOST_KEYS_IN_A_LABEL = 3

Logs = dict[Path, dict[str, Points]]  # by run, then by logged name
Groups = dict[str, list[Path]]  # by label


def write_comparison(arguments: Mapping[Path, LogRow], states: Mapping[Path, str], page: Path) -> Path:
    """Of the runs with these args.json and states."""
    runs = list(states)
    if page.is_dir():
        raise ConfigError(f"{page} is a folder. Give --output the name of a file, such as {page / 'report.html'}.")
    logs = {run: series.by_name(JsonlLog(run / "logging.jsonl")) for run in runs}
    settings = {key: shortened(by_run) for key, by_run in differences(arguments).items()}
    run_names = names(runs)
    groups = _groups(run_names, settings)
    colours = pages.line_colours(groups)
    metrics = curves.in_order({key: points for log in logs.values() for key, points in log.items()})

    sections: dict[str, list[object]] = {name: [] for name in curves.SECTIONS}
    zeros = []
    for key, metric in metrics.items():
        chart = _averaged(key, groups, logs)
        if curves.is_zero(chart):
            zeros.append(key)
        else:
            sections[curves.section_of(metric)].append((key, {}, charts.svg(chart, colours, "step")))

    results = _results(metrics)
    last = {run: {key: log[key][-1][1] for key in results if key in log} for run, log in logs.items()}
    text = pages.render(
        "comparison.html",
        name=runs[0].resolve().parent.name,
        names=run_names,
        states=states,
        steps={run: max((points[-1][0] for points in log.values()), default=0) for run, log in logs.items()},
        settings=settings,
        groups=groups,
        colours=colours,
        results=results,
        last=last,
        means={label: _means([last[run] for run in members]) for label, members in groups.items()},
        sections=sections,
        zeros=zeros,
    )
    page.parent.mkdir(parents=True, exist_ok=True)
    replace_text(page, [text])
    return page


def _groups(run_names: Mapping[Path, str], settings: Mapping[str, Mapping[Path, str]]) -> Groups:
    """A group is called by its settings, or by its first run if many settings differ."""
    keys = [key for key in settings if key != "seed"]
    alike = collections.defaultdict(list)
    for run in run_names:
        alike[tuple(f"{key}={settings[key][run]}" for key in keys if run in settings[key])].append(run)
    if len(keys) > _MOST_KEYS_IN_A_LABEL:
        return {run_names[members[0]]: members for members in alike.values()}
    return {", ".join(values) or "all": members for values, members in alike.items()}


def _averaged(key: str, groups: Groups, logs: Logs) -> Chart:
    """At each step, over the seeds that logged it."""
    chart = Chart(key)
    for label, members in groups.items():
        by_step = collections.defaultdict(list)
        for run in members:
            for step, value in logs[run].get(key, ()):
                by_step[step].append(value)
        if by_step:
            chart.lines[label] = _curve(by_step, statistics.fmean)
            chart.bands[label] = _curve(by_step, min), _curve(by_step, max)
    return chart


def _curve(by_step: Mapping[float, list[float]], combine: Callable[[list[float]], float]) -> Points:
    return [(step, combine(by_step[step])) for step in sorted(by_step)]


def _results(metrics: Mapping[str, Metric]) -> list[str]:
    """The few logged names that the tables show, those of validation first."""
    chosen = [key for key, metric in metrics.items() if metric.name in _RESULTS and not metric.task]
    return sorted(chosen, key=lambda key: metrics[key].split == "training")[:_MOST_RESULTS]


def _means(seeds: list[dict[str, float]]) -> dict[str, str]:
    texts = {}
    for key in {key for seed in seeds for key in seed}:
        values = [seed[key] for seed in seeds if key in seed]
        spread = f" ± {statistics.stdev(values):.2g}" if len(values) > 1 else ""
        texts[key] = f"{statistics.fmean(values):.4g}{spread}"
    return texts
