"""A run's report: report.html, trace.json and the pictures in images/, all made from the files in its folder."""

import json
import time
from pathlib import Path

from suite.common.errors import ConfigError
from suite.common.json_log import JsonlLog, replace_text
from suite.telemetry import device_log, series, units
from suite.telemetry.display import printable
from suite.telemetry.findings import findings
from suite.telemetry.trace import trace
from suite.telemetry.usage_record import FILE, PoolUsage, Shown, UsageRecord, read_usage

_PICTURES = ("reward", "loss", "divergence", "accuracy", "mrr", "kl", "completion_length", "grad_norm")
_CURVES = (*_PICTURES, "entropy", "step_time", "tokens_per_second", "mfu")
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
_COLOURS = {
    "generate": "#3b7dd8", "reward": "#2ca67a", "tool": "#8fc93a", "teacher": "#d16ba5", "reference": "#8a6bd1",
    "train": "#e8833a", "publish": "#ecc63f", "page": "#56c4d8", "save": "#9a6b4f", "validate": "#a9c4e8",
    "start": "#b4bac3", "controller": "#4a5361", "wait": "#d9dde3",
}  # fmt: skip
_LINE_COLOURS = {
    "training": "#2563b8", "rollout": "#2563b8", "validation": "#c9601a", "train": "#c9601a", "teacher": "#b04a86",
}  # fmt: skip
_PROMPTS_SHOWN = 4

Curves = dict[str, dict[str, series.Points]]  # by chart, then by line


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
    curves = series.by_step(JsonlLog(folder / "logging.jsonl"), _CURVES)
    samples = list(JsonlLog(folder / device_log.FILE))
    hardware = {title: lines for name, title in _HARDWARE.items() if (lines := series.by_role(samples, name))}
    page = _render(
        name=printable(folder.resolve().name),
        record=record,
        missing=missing,
        **_draw(folder, record, curves, hardware, pictures) if charts else {},
        **_from_usage(record) if record else {},
    )
    replace_text(folder / "report.html", [page])
    if record:
        replace_text(folder / "trace.json", [json.dumps(trace(record, hardware), separators=(",", ":"))])
    return folder / "report.html"


def _draw(
    folder: Path, record: UsageRecord | None, curves: Curves, hardware: Curves, pictures: bool
) -> dict[str, object]:
    from suite.telemetry import charts, lanes

    labels = {label for lines in (curves | hardware).values() for label in lines}
    colours = {label: _LINE_COLOURS.get(label.split("+")[0], "#7b8494") for label in labels}
    if pictures:
        (folder / "images").mkdir(exist_ok=True)
        for name in curves.keys() & _PICTURES:
            charts.save_png(curves[name], colours, folder / "images" / f"{name}.png")

    def over_time(lines: dict[str, series.Points]) -> str:
        size, unit = units.time_unit(max(points[-1][0] for points in lines.values()))
        scaled = {label: [(x / size, y) for x, y in points] for label, points in lines.items()}
        return charts.svg(scaled, colours, unit)

    timelines = list(lanes.timelines(record)) if record else []
    phases = {box.phase for timeline in timelines for lane in timeline.lanes.values() for box in lane}
    return {
        "curves": [(name, list(lines), charts.svg(lines, colours, "step")) for name, lines in curves.items()],
        "hardware": [(title, list(lines), over_time(lines)) for title, lines in hardware.items()],
        "line_colours": colours,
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
        "shown": _spread(record.shown),
    }


def _seconds_by_phase(pool: PoolUsage) -> list[tuple[str, float]]:
    """GPU-seconds by phase. What no command took is waiting."""
    lines = sorted(pool.seconds.items(), key=lambda item: -item[1])
    return [*lines, ("wait", max(0.0, pool.held - sum(pool.seconds.values())))]


def _order(phase: str) -> int:
    return [*_COLOURS, phase].index(phase)


def _spread(shown: list[Shown]) -> list[Shown]:
    places = {round(index * (len(shown) - 1) / (_PROMPTS_SHOWN - 1)) for index in range(_PROMPTS_SHOWN)}
    return [each for place, each in enumerate(shown) if place in places]


def _render(**values: object) -> str:
    import jinja2

    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {
        "duration": units.duration,
        "number": units.number,
        "percent": "{:.0%}".format,
        "at": lambda share: f"{share * 100:.3f}%",
        "colour": lambda phase: _COLOURS.get(phase, "#7d8a5c"),
        "date": lambda seconds: time.strftime("%F %T %Z", time.localtime(seconds)),
    }
    return environment.from_string(Path(__file__).with_name("report.html").read_text("utf-8")).render(values)
