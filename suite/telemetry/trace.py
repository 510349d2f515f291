"""trace.json: the timeline in Chrome's trace event format, which Perfetto opens."""

from collections.abc import Iterator

from suite.common.json_log import LogRow
from suite.telemetry.series import Points
from suite.telemetry.usage_record import CONTROLLER, UsageRecord


def trace(record: UsageRecord, counters: dict[str, dict[str, Points]]) -> LogRow:
    """`counters` has a curve for each name and lane."""
    return {"displayTimeUnit": "ms", "traceEvents": list(_events(record, counters))}


def _events(record: UsageRecord, counters: dict[str, dict[str, Points]]) -> Iterator[LogRow]:
    lanes = {lane: index for index, lane in enumerate((CONTROLLER, *record.pools), 1)}
    steps = len(lanes) + 1  # the thread that shows them, beside the controller's

    def at(lane: str, seconds: float) -> LogRow:
        return {"pid": lanes[lane], "tid": lanes[lane], "ts": round(seconds * 1e6)}

    def span(lane: str, name: str, start: float, end: float) -> LogRow:
        return at(lane, start) | {"ph": "X", "name": name, "dur": round(end * 1e6) - round(start * 1e6)}

    for lane in lanes:
        yield at(lane, 0) | {"ph": "M", "name": "process_name", "args": {"name": lane}}
        yield at(lane, 0) | {"ph": "M", "name": "thread_name", "args": {"name": "phase"}}
    yield at(CONTROLLER, 0) | {"ph": "M", "name": "thread_name", "args": {"name": "step"}, "tid": steps}

    ended = dict.fromkeys(lanes, 0.0)  # a lane changes its rank between windows, but its spans may not overlap
    for window in record.windows:
        if window.step:
            yield span(CONTROLLER, f"step {window.step}", window.step_start, window.end) | {"tid": steps}
        for lane, spans in window.lanes.items():
            arguments = {"rank": window.ranks[lane]} if lane in window.ranks else {}
            for name, start, end in spans:
                if end > ended[lane]:
                    yield span(lane, name, max(start, ended[lane]), end) | {"args": arguments}
                    ended[lane] = end
    for event in record.events:
        yield at(CONTROLLER, event.elapsed) | {"ph": "i", "s": "g", "name": event.kind, "args": {"text": event.text}}
    for name, curves in counters.items():
        for lane in curves.keys() & lanes.keys():
            yield from (at(lane, x) | {"ph": "C", "name": name, "args": {"mean": round(y, 3)}} for x, y in curves[lane])
