"""Batches on their way to the trainer: one thread samples them, and another scores them."""

import collections
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from suite.common.errors import RunError
from suite.common.phases import phase
from suite.rpc.workers import Workers

A = TypeVar("A")
B = TypeVar("B")
_POLL_SECONDS = 0.1


class Pipeline:
    """The main thread starts every batch, between its steps. So the weights that sample it never depend on timing."""

    def __init__(self, workers: Workers, teacher_pool_samples: bool) -> None:
        self._workers = workers
        self._teacher_pool_samples = teacher_pool_samples
        self._closed = False
        self.further_checks: list[Callable[[], None]] = []  # that raise if sampling cannot go on
        self._sampling = _DaemonExecutor("sampling")
        self._scoring = _DaemonExecutor("scoring")
        self._samplers_free: Future[Any] | None = None
        # A teacher's next pass waits for this. Started earlier, it would hold up the states that the trainer needs.
        self.delivered: threading.Event | None = None

    def close(self) -> None:
        self._closed = True
        self._sampling.close()
        self._scoring.close()

    def check(self) -> None:
        self._check_open()
        self._workers.check()
        for check in self.further_checks:
            check()

    def run(self, jobs: Iterable[Callable[[], A]], score: Callable[[A], B], ahead: int) -> Iterator[B]:
        """Each job samples a batch. It starts once the samplers are free, at most `ahead` before its turn."""
        under_way: collections.deque[Future[B]] = collections.deque()
        self._wait(self._samplers_free)
        for sampling in jobs:
            if not ahead:
                yield score(sampling())
                continue
            sampled = self._sampling.submit(partial(self._sample, sampling))
            under_way.append(self._scoring.submit(partial(self._score, score, sampled)))
            self._samplers_free = under_way[-1] if self._teacher_pool_samples else sampled
            if len(under_way) > ahead:
                yield self._wait(under_way.popleft())
            self._wait(self._samplers_free)
        while under_way:
            yield self._wait(under_way.popleft())

    def in_scoring_thread(self, job: Callable[[], A]) -> Future[A]:
        return self._scoring.submit(partial(self._watched, job))

    def in_own_thread(self, job: Callable[[], A]) -> Future[A]:
        executor = _DaemonExecutor("replacing")
        result = executor.submit(partial(self._watched, job))
        executor.close(wait=False)
        return result

    def _watched(self, job: Callable[[], A]) -> A:
        self._workers.watch_also(self._check_open)
        return job()

    def _sample(self, sampling: Callable[[], A]) -> A:
        self._workers.watch_also(self._check_open)
        if self._teacher_pool_samples:
            self._await_delivery()
        return sampling()

    def _score(self, score: Callable[[A], B], sampled: Future[A]) -> B:
        self._workers.watch_also(self._check_open)
        samples = sampled.result()
        self._await_delivery()
        return score(samples)

    def _await_delivery(self) -> None:
        self._check_open()
        while self.delivered and not self.delivered.wait(_POLL_SECONDS):
            self._check_open()

    def _wait(self, result: Future[Any] | None) -> Any:
        if result is None:
            return None
        with phase("wait"):
            while futures.wait([result], _POLL_SECONDS).not_done:
                self.check()
        return result.result()

    def _check_open(self) -> None:
        if self._closed:
            raise RunError("the run has ended.")


class _DaemonExecutor:
    """One thread that works in order. Unlike a ThreadPoolExecutor, it lets the process end despite a hung reward."""

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)

    def submit(self, job: Callable[[], A]) -> Future[A]:
        if not self._thread.ident:
            self._thread.start()
        result: Future[A] = Future()
        result.set_running_or_notify_cancel()  # so that nobody can cancel it
        self._jobs.put((job, result))
        return result

    def close(self, wait: bool = True) -> None:
        self._jobs.put(None)
        if wait and self._thread.ident:
            self._thread.join(2)

    def _work(self) -> None:
        for job, result in iter(self._jobs.get, None):
            try:
                result.set_result(job())
            except BaseException as error:
                result.set_exception(error)
