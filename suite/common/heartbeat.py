"""Long work reports that it is moving, so that deadlines measure time without progress."""

import time
from collections.abc import Callable

_listener: Callable[[], None] | None = None
_last = 0.0


def listen(listener: Callable[[], None]) -> None:
    global _listener
    _listener = listener


def beat() -> None:
    global _last
    if _listener and time.monotonic() - _last > 1:
        _last = time.monotonic()
        _listener()
