"""The report's charts and timelines, as shapes for its template to draw.

Importing matplotlib takes longer than a preempted job has.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from suite.telemetry.series import Points
from suite.telemetry.usage_record import CONTROLLER, UsageRecord, Window

Ticks = list[tuple[float, str]]  # a share of the axis, and its label

_FEW_WINDOWS = 30  # up to which a whole run is drawn span by span


def duration(seconds: float) -> str:
    for size, unit in ((3600, "h"), (60, "min"), (1, "s")):
        if seconds >= size * (2 if size > 1 else 1):
            return f"{number(seconds / size)} {unit}"
    return f"{number(seconds * 1000)} ms" if seconds else "0 s"


def number(value: float) -> str:
    """To three digits, and with no exponent unless it is tiny or huge."""
    if 1e-4 <= abs(value) < 1e9:
        return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"
    return f"{value:.3g}"


@dataclass
class Chart:
    title: str
    x_label: str
    lines: dict[str, Points]  # as shares of the axes
    x_ticks: Ticks
    y_ticks: Ticks


def chart(title: str, lines: dict[str, Points], over_time: bool = False) -> Chart:
    xs, ys = zip(*itertools.chain(*lines.values()), strict=True)
    size, x_label = _time_unit(max(xs)) if over_time else (1, "step")
    low, high = min(ys), max(ys)
    if over_time or 0 < low < high / 2 or low == high:
        low, high = min(low, 0), max(high, 0)
    x_share, x_ticks = _axis(0, max(xs) / size, 5, whole=not over_time)
    margin = (high - low) / 25
    y_share, y_ticks = _axis(low - margin * (low != 0), high + margin, 6)
    placed = {label: [(x_share(x / size), y_share(y)) for x, y in points] for label, points in lines.items()}
    return Chart(title, x_label, placed, x_ticks, y_ticks)


@dataclass
class Box:
    """Its sides are shares of a lane."""

    phase: str
    left: float
    width: float
    seconds: float
    top: float = 0.0
    height: float = 1.0


@dataclass
class Timeline:
    title: str
    lanes: dict[str, list[Box]]
    ticks: Ticks
    marks: Ticks = field(default_factory=list)  # events, or the starts of steps


def timelines(record: UsageRecord) -> Iterator[Timeline]:
    windows, events = record.windows, [(event.elapsed, event.kind) for event in record.events]
    if not windows:
        return
    steps = [window for window in windows if window.step]
    if len(steps) > 1:
        # The last step's window is untypical when sampling runs ahead, as nothing is left to sample.
        shown = steps[: len(steps) - record.max_lag][-3:] or steps[-3:]
        marks = [(window.step_start, f"step {window.step}") for window in shown]
        yield _detailed("Late steps, in detail", record, windows, shown[0].step_start, shown[-1].end, marks)
    if len(windows) <= _FEW_WINDOWS:
        yield _detailed("The whole run", record, windows, 0, windows[-1].end, events)
    else:
        yield _stacked(record, events)


def _detailed(
    title: str, record: UsageRecord, windows: list[Window], start: float, end: float, marks: Ticks
) -> Timeline:
    timeline = _empty(title, record, start, end, marks)
    for window in windows:
        for lane, spans in window.lanes.items():
            for name, first, last in spans:
                left, right = max(first, start), min(last, end)
                if right > left:
                    box = Box(name, (left - start) / (end - start), (right - left) / (end - start), last - first)
                    timeline.lanes[lane].append(box)
    return timeline


def _stacked(record: UsageRecord, marks: Ticks) -> Timeline:
    end = record.stretches[-1].end
    timeline = _empty("The whole run: each phase's share of the time, as its height", record, 0, end, marks)
    for stretch in record.stretches:
        length = stretch.end - stretch.start
        for lane, seconds in stretch.lanes.items():
            top, whole = 1.0, max(length, sum(seconds.values()), 1e-9)
            for name in sorted(seconds):
                top -= (height := seconds[name] / whole)
                if height > 0.005:
                    timeline.lanes[lane].append(
                        Box(name, stretch.start / end, length / end, seconds[name], top, height)
                    )
    return timeline


def _empty(title: str, record: UsageRecord, start: float, end: float, marks: Ticks) -> Timeline:
    size, unit = _time_unit(end - start)
    share, ticks = _axis(0, (end - start) / size, 8)
    lanes: dict[str, list[Box]] = {lane: [] for lane in (*record.pools, CONTROLLER)}
    placed: Ticks = []
    for at, label in marks:
        where = min(1.0, share((at - start) / size))
        crowded = any(text and where - earlier < 0.05 for earlier, text in placed)
        placed.append((where, "" if crowded else label))
    return Timeline(title, lanes, [(at, f"{label} {unit}") for at, label in ticks], placed)


def _time_unit(seconds: float) -> tuple[float, str]:
    return (3600, "h") if seconds > 7200 else (60, "min") if seconds > 300 else (1, "s")


def _axis(low: float, high: float, count: int, whole: bool = False) -> tuple[Callable[[float], float], Ticks]:
    """A function from a value to its share of the axis, and up to `count` round ticks."""
    length = high - low or 1
    power = 10 ** math.floor(math.log10(length / count))
    step = max(next(power * each for each in (1, 2, 5, 10) if power * each * count >= length), int(whole))
    values = [index * step for index in range(math.ceil(low / step), math.floor((low + length) / step) + 1)]
    labels = [f"{value / 1000:g}k" if step >= 1000 and value else f"{value:g}" for value in values]
    return lambda value: (value - low) / length, [
        ((v - low) / length, text) for v, text in zip(values, labels, strict=True)
    ]
