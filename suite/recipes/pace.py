"""When the clock asks for a checkpoint: every `save_minutes`, and before the time limit."""

import collections
import time

from suite.control import Control


class Pace:
    def __init__(self, save_minutes: float, control: Control, start_seconds: float) -> None:
        """Until a save has been timed, it is taken to last as long as the start, which read the same weights."""
        self.control, self._interval, self._start_seconds = control, save_minutes * 60, start_seconds
        self._marked = self._saved = time.monotonic()
        self._stretches = collections.deque[float](maxlen=20)

    def wants_save(self, save_seconds: float | None) -> bool:
        """Call wherever a checkpoint could be taken. The work up to the next call is expected to be like the last."""
        now = time.monotonic()
        self._stretches.append(now - self._marked)
        self._marked = now
        self.control.expect(max(self._stretches), self._start_seconds if save_seconds is None else save_seconds)
        return bool(self.control.reason) or 0 < self._interval <= now - self._saved

    def saved(self) -> None:
        self._saved = time.monotonic()
        self.control.saves += 1
