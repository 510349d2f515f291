"""When the clock asks for a checkpoint: every `save_minutes`, and before the time limit."""

import collections
import time

from suite.controller.control import TIME_LIMIT, Control

_MARGIN_SECONDS = 15  # to end the workers, write the report and requeue


class SavePolicy:
    def __init__(self, save_minutes: float, control: Control, start_seconds: float) -> None:
        """Until a save has been timed, it is taken to last as long as the start, which read the same weights."""
        self.control = control
        self._interval = save_minutes * 60
        self._start_seconds = start_seconds
        self._marked = self._saved = time.monotonic()
        self._stretches = collections.deque[float]([0], maxlen=20)
        self.validation_seconds = 0.0  # of the last one
        self.urgent = False  # the run may stop after the next save, so that must be waited for

    def wants_save(self, save_seconds: float | None) -> bool:
        """Call wherever a checkpoint could be taken. The work up to the next call is expected to be like the last."""
        now = time.monotonic()
        self._stretches.append(now - self._marked)
        self._marked = now
        expected = self._start_seconds if save_seconds is None else save_seconds
        self.urgent = bool(self.control.reason) or self._is_short(expected)
        return self.urgent or 0 < self._interval <= now - self._saved

    def saved(self, seconds: float | None) -> str | None:
        """Return why the run must stop now, if it must."""
        self._saved = time.monotonic()
        if self.urgent and self._is_short(seconds or 0):
            self.control.reason = self.control.reason or TIME_LIMIT
        return self.control.reason if self.urgent else None

    def _is_short(self, save_seconds: float) -> bool:
        needed = 1.5 * max(self._stretches) + self.validation_seconds + 2 * save_seconds + _MARGIN_SECONDS
        return self.control.deadline is not None and time.monotonic() + needed > self.control.deadline
