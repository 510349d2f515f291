"""Which phase this process is in. The controller and the workers mark theirs in the same way."""

import collections
import contextlib
import threading
import time
from collections.abc import Callable, Iterator

BACKGROUND = "background/"  # starts the counters of seconds that unwatched threads spent in each phase

_thread = threading.local()
_lock = threading.Lock()
_counts: dict[str, float] = collections.defaultdict(float)
_listeners: list[Callable[[], None]] = []


class Stopwatch:
    """Cuts one thread's time into phases, with no gap or overlap. It reads the host's clock and nothing else."""

    def __init__(self, name: str, lap: Callable[[str, float, float], None]) -> None:
        """`lap` gets the name, start and end of each stretch."""
        self.phase, self._lap, self._since = name, lap, time.perf_counter()

    def attach(self) -> None:
        _thread.watch = self

    def detach(self) -> None:
        _thread.watch = None

    def switch(self, name: str) -> str:
        """Return the phase that ends."""
        ended, start = self.phase, self._since
        self.phase, self._since = name, time.perf_counter()
        self._lap(ended, start, self._since)
        return ended


@contextlib.contextmanager
def phase(name: str) -> Iterator[None]:
    """Time inside a nested phase counts for the inner one alone. Each thread has its own."""
    if not getattr(_thread, "watch", None):
        Stopwatch("", _count_background).attach()
    watch = _thread.watch
    outer = watch.switch(name)
    try:
        yield
    finally:
        watch.switch(outer)


def count(name: str, amount: float) -> None:
    """Add to a counter of the current step, such as `paged_bytes`."""
    with _lock:
        _counts[name] += amount


def take_counts() -> dict[str, float]:
    with _lock:
        taken = dict(_counts)
        _counts.clear()
    return taken


def own_work_done() -> None:
    """Called before the gradients are reduced. After that all ranks take equally long, and a slow one cannot show."""
    for listener in _listeners:
        listener()


def on_own_work_done(listener: Callable[[], None]) -> None:
    _listeners[:] = [listener]


def _count_background(name: str, start: float, end: float) -> None:
    if name:
        count(BACKGROUND + name, end - start)
