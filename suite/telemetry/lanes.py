"""The report's timelines, as boxes for its template to place.

They are not matplotlib's, whose SVG cannot show a box's phase and duration under the pointer.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from suite.telemetry import charts
from suite.telemetry.units import time_unit
from suite.telemetry.usage_record import CONTROLLER, UsageRecord, Window

Ticks = list[tuple[float, str]]  # a place on the axis, and its label

_FEW_WINDOWS = 30  # up to which a whole run is drawn span by span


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
    marks: Ticks  # events, or the starts of steps


def timelines(record: UsageRecord) -> Iterator[Timeline]:
    windows = record.windows
    events = [(event.elapsed, event.kind) for event in record.events]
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
            whole = max(length, sum(seconds.values()), 1e-9)
            top = 1.0
            for name in sorted(seconds):
                height = seconds[name] / whole
                top -= height
                if height > 0.005:
                    timeline.lanes[lane].append(
                        Box(name, stretch.start / end, length / end, seconds[name], top, height)
                    )
    return timeline


def _empty(title: str, record: UsageRecord, start: float, end: float, marks: Ticks) -> Timeline:
    length = end - start or 1
    size, unit = time_unit(length)
    ticks = [(tick * size / length, f"{tick:g} {unit}") for tick in charts.ticks(length / size)]
    placed: Ticks = []
    for at, label in marks:
        share = min(1.0, (at - start) / length)
        crowded = any(text and share - earlier < 0.05 for earlier, text in placed)
        placed.append((share, "" if crowded else label))
    return Timeline(title, {lane: [] for lane in (*record.pools, CONTROLLER)}, ticks, placed)
