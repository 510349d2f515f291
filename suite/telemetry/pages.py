"""Filling in the templates of a run's report and of a comparison."""

import colorsys
import time
from collections.abc import Iterable
from pathlib import Path

from suite.telemetry import units
from suite.telemetry.display import printable

PHASE_COLOURS = {
    "generate": "#3b7dd8", "reward": "#2ca67a", "tool": "#8fc93a", "teacher": "#d16ba5", "reference": "#8a6bd1",
    "train": "#e8833a", "publish": "#ecc63f", "page": "#56c4d8", "save": "#9a6b4f", "validate": "#a9c4e8",
    "start": "#b4bac3", "controller": "#4a5361", "wait": "#d9dde3",
}  # fmt: skip
_LINE_COLOURS = ("#2563b8", "#c9601a", "#1d8a5f", "#b04a86", "#7256c2", "#8a7410", "#0e8a9e", "#5b6575")
_USUAL_COLOUR = {"training": 0, "rollout": 0, "validation": 1, "train": 1, "teacher": 3, "controller": 7}


def line_colours(labels: Iterable[str]) -> dict[str, str]:
    """A different one for each line of a chart. Splits and roles keep theirs from chart to chart."""
    numbers: dict[str, int] = {}
    for label in sorted(labels, key=lambda label: label.split("+")[0] not in _USUAL_COLOUR):
        number = _USUAL_COLOUR.get(label.split("+")[0], 0)
        while number in numbers.values():
            number += 1
        numbers[label] = number
    return {label: _colour(number) for label, number in numbers.items()}


def _colour(number: int) -> str:
    if number < len(_LINE_COLOURS):
        return _LINE_COLOURS[number]
    shares = colorsys.hls_to_rgb(number * 0.382 % 1, 0.3 + number % 3 / 10, 0.7)  # by the golden angle
    return "#" + bytes(round(share * 255) for share in shares).hex()


def render(template: str, **values: object) -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "printable": printable,
        "duration": units.duration,
        "number": units.number,
        "percent": "{:.0%}".format,
        "at": lambda share: f"{share * 100:.3f}%",
        "colour": lambda phase: PHASE_COLOURS.get(phase, "#7d8a5c"),
        "date": lambda seconds: time.strftime("%F %T %Z", time.localtime(seconds)),
    }
    return environment.get_template(template).render(values)
