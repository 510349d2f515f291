"""A run's report."""

from pathlib import Path

from suite.telemetry.curves import draw_curves
from suite.telemetry.journal import Journal


def write_report(folder: Path) -> Path:
    draw_curves(Journal(folder / "logging.jsonl"), folder / "images")
    return folder / "report.html"
