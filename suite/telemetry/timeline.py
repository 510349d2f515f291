"""Keeping a run's timeline within a fixed size."""

import math

from suite.rpc.usage import PhaseSpan
from suite.telemetry.usage_record import ByPhase, Stretch, UsageRecord, Window, add, by_phase

FIRST_WINDOWS, LAST_WINDOWS = 10, 50
_MOST_SPANS = 120  # in one lane of a window
_MOST_STRETCHES = 200


def extend(record: UsageRecord, window: Window, totals: dict[str, ByPhase]) -> None:
    window.lanes = {lane: _coarse(spans) for lane, spans in window.lanes.items()}
    record.windows.append(window)
    if len(record.windows) > FIRST_WINDOWS + LAST_WINDOWS:
        del record.windows[FIRST_WINDOWS]

    stretches, new = record.stretches, Stretch(window.start, window.end, 1, totals)
    if stretches and stretches[-1].windows < record.windows_per_stretch:
        _absorb(stretches[-1], new)
        return
    if len(stretches) == _MOST_STRETCHES:
        stretches[:] = map(_absorb, stretches[::2], stretches[1::2])
        record.windows_per_stretch *= 2
    stretches.append(new)


def _absorb(first: Stretch, second: Stretch) -> Stretch:
    first.end, first.windows = second.end, first.windows + second.windows
    for lane, seconds in second.lanes.items():
        add(first.lanes.setdefault(lane, {}), seconds)
    return first


def _coarse(spans: list[PhaseSpan]) -> list[PhaseSpan]:
    """Neighbours are joined until few enough are left, under the phase that most of their time was in."""
    size = math.ceil(len(spans) / _MOST_SPANS)
    if size > 1:
        spans = [_joined(spans[index : index + size]) for index in range(0, len(spans), size)]
    return [(name, round(start, 4), round(end, 4)) for name, start, end in spans if end - start >= 1e-4]


def _joined(spans: list[PhaseSpan]) -> PhaseSpan:
    seconds = by_phase(spans)
    start = spans[0][1]
    return max(seconds, key=seconds.__getitem__), start, start + sum(seconds.values())  # so idle time stays idle
