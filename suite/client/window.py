"""With `partial_rollouts`: the groups that are under way, and which of them each batch takes."""

import itertools
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")
_POLL_SECONDS = 0.1


@dataclass(eq=False)
class _Entry(Generic[T]):
    number: int
    last_batch: int  # that may train on it
    result: Future[T]
    finished: int | None = None  # its place in the order of finishing


class Window(Generic[T]):
    """A batch takes the first groups that are done, but also those that could not be trained within the lag otherwise.

    None is ever dropped, or the run would learn to prefer short answers.
    """

    def __init__(self, size: int, ahead: int) -> None:
        """`size` is a batch's groups. One may train up to `ahead` batches after the one before which it started."""
        self._size, self._ahead = size, ahead
        self._entries: list[_Entry[T]] = []
        self._batch = self._started = 0
        self._finishing = itertools.count()

    @property
    def free(self) -> int:
        """How many more should start. Were as many under way as the lag allows, each would be due in its turn."""
        return self._size + (self._ahead + 1) * self._size // 2 - len(self._entries)

    @property
    def overtaken(self) -> list[int]:
        """The numbers of those under way that started before one that has been taken."""
        waiting = [entry.number for entry in self._entries]
        newest_taken = max(set(range(waiting[0] if waiting else 0, self._started)) - set(waiting), default=-1)
        return [number for number in waiting if number < newest_taken]

    def add(self, result: Future[T]) -> None:
        entry = _Entry(self._started, self._batch + self._ahead, result)
        result.add_done_callback(lambda _: setattr(entry, "finished", next(self._finishing)))
        self._entries.append(entry)
        self._started += 1

    def take(self, check: Callable[[], None]) -> list[T]:
        """The next batch, in the order in which its groups started. It is empty once none is left."""
        while (chosen := self._choose()) is None:
            check()
            running = [entry.result for entry in self._entries if entry.finished is None]
            futures.wait(running, _POLL_SECONDS, futures.FIRST_COMPLETED)
        results = [entry.result.result() for entry in self._entries if entry in chosen]
        self._entries = [entry for entry in self._entries if entry not in chosen]
        self._batch += 1
        return results

    def _choose(self) -> set[_Entry[T]] | None:
        done = sorted(
            (entry for entry in self._entries if entry.finished is not None), key=lambda each: each.finished or 0
        )
        for entry in done:
            entry.result.result()  # a failure must not wait for its turn
        chosen: list[_Entry[T]] = []
        for later in range(self._ahead + 1):
            last = self._batch + later
            needed = sum(entry.last_batch <= last for entry in self._entries) - later * self._size
            if later == self._ahead:
                needed = min(self._size, len(self._entries))
            candidates = [entry for entry in done if entry.last_batch <= last and entry not in chosen]
            chosen += candidates[: max(0, needed - len(chosen))]
            if len(chosen) < needed:
                return None
        return set(chosen)
