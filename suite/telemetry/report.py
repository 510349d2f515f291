"""A run's report: report.html, trace.json and the pictures in images/, all made from the files in its folder."""

import json
from pathlib import Path

from suite.common.errors import ConfigError
from suite.common.json_log import JsonlLog, replace_text
from suite.telemetry import curves, device_log, pages, series, units
from suite.telemetry.completions import thumbnail_addresses
from suite.telemetry.curves import Chart
from suite.telemetry.display import printable
from suite.telemetry.findings import findings
from suite.telemetry.trace import trace
from suite.telemetry.usage_record import FILE, PoolUsage, Shown, UsageRecord, read_usage

_HARDWARE = {
    "utilisation": "GPU utilisation",
    "memory_gib": "GPU memory, GiB",
    "outside_torch_gib": "GPU memory outside torch, GiB",
    "power_watts": "GPU power, W",
    "temperature_celsius": "GPU temperature, °C",
    "sm_clock_mhz": "GPU clock, MHz",
    "pcie_rx_mb_per_second": "PCIe to the GPU, MB/s",
    "nvlink_tx_mb_per_second": "NVLink sent, MB/s",
    "host_cpu": "Host CPU load",
    "host_memory_gib": "Host memory, GiB",
    "process_memory_gib": "Process memory, GiB",
}
_PROMPTS_SHOWN = 4


def write_report(folder: Path, pictures: bool = True, charts: bool = True) -> Path:
    """Without `pictures` it leaves images/ as it is. Without `charts` it draws nothing, and needs no matplotlib."""
    if not any((folder / name).exists() for name in (FILE, "logging.jsonl")):
        problem = "has not begun training" if (folder / "logs").is_dir() else "is not a run folder"
        raise ConfigError(
            f"{folder} {problem}: it has no logging.jsonl. Give the `output_dir` of a run that has begun."
        )
    try:
        record, missing = read_usage(folder), f"this run has no {FILE}"
    except ValueError as error:
        record, missing = None, str(error)
    logged = series.by_name(JsonlLog(folder / "logging.jsonl"))
    samples = list(JsonlLog(folder / device_log.FILE))
    hardware = {title: lines for name, title in _HARDWARE.items() if (lines := series.by_role(samples, name))}
    page = pages.render(
        "report.html",
        name=printable(folder.resolve().name),
        record=record,
        missing=missing,
        validation=curves.last_validation(logged),
        **_draw(folder, record, logged, hardware, pictures) if charts else {},
        **_from_usage(record) if record else {},
    )
    replace_text(folder / "report.html", [page])
    if record:
        replace_text(folder / "trace.json", [json.dumps(trace(record, hardware), separators=(",", ":"))])
    return folder / "report.html"


def _draw(
    folder: Path,
    record: UsageRecord | None,
    logged: dict[str, series.Points],
    hardware: dict[str, dict[str, series.Points]],
    pictures: bool,
) -> dict[str, object]:
    from suite.telemetry import charts, lanes

    sections, zeros = curves.of_one_run(logged)
    if pictures:
        (folder / "images").mkdir(exist_ok=True)
        for chart in reversed(sections["Curves"]):  # of charts with one title, the first has the pooled lines
            if chart.title in curves.MAIN:
                charts.save_png(chart, pages.line_colours(chart.lines), folder / "images" / f"{chart.title}.png")

    def figure(chart: Chart, x_label: str = "step") -> tuple[str, dict[str, str], str]:
        colours = pages.line_colours(chart.lines)
        return chart.title, colours, charts.svg(chart, colours, x_label)

    def over_time(title: str, lines: dict[str, series.Points]) -> tuple[str, dict[str, str], str]:
        size, unit = units.time_unit(max(points[-1][0] for points in lines.values()))
        scaled = {label: [(x / size, y) for x, y in points] for label, points in lines.items()}
        return figure(Chart(title, scaled), unit)

    timelines = list(lanes.timelines(record)) if record else []
    phases = {box.phase for timeline in timelines for lane in timeline.lanes.values() for box in lane}
    return {
        "sections": {name: list(map(figure, members)) for name, members in sections.items()},
        "zeros": zeros,
        "hardware": [over_time(title, lines) for title, lines in hardware.items()],
        "timelines": timelines,
        "legend": sorted(phases, key=_order),
    }


def _from_usage(record: UsageRecord) -> dict[str, object]:
    pools = record.pools.values()
    return {
        "findings": findings(record),
        "step": sorted(record.steps.seconds.items(), key=lambda item: _order(item[0])),
        "by_phase": {roles: _seconds_by_phase(pool) for roles, pool in record.pools.items() if pool.held},
        "held": sum(pool.held for pool in pools),
        "busy": sum(sum(pool.seconds.values()) for pool in pools),
        "joules": sum(sum(pool.joules.values()) for pool in pools),
        "on_gpus": any(pool.device for pool in pools),
        "shown": [(each, list(thumbnail_addresses(each.images))) for each in _spread(record.shown)],
    }


def _seconds_by_phase(pool: PoolUsage) -> list[tuple[str, float]]:
    """GPU-seconds by phase. What no command took is waiting."""
    lines = sorted(pool.seconds.items(), key=lambda item: -item[1])
    return [*lines, ("wait", max(0.0, pool.held - sum(pool.seconds.values())))]


def _order(phase: str) -> int:
    return [*pages.PHASE_COLOURS, phase].index(phase)


def _spread(shown: list[Shown]) -> list[Shown]:
    places = {round(index * (len(shown) - 1) / (_PROMPTS_SHOWN - 1)) for index in range(_PROMPTS_SHOWN)}
    return [each for place, each in enumerate(shown) if place in places]
