"""The controller's record of a run, over all its restarts."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Self

from suite.config.config import Config
from suite.models.architecture import Architecture
from suite.runtime.messages import Hello
from suite.telemetry.journal import Row
from suite.telemetry.usage import Usage


class Recorder:
    """It changes no file before `begin`, since the run may still be refused."""

    def __init__(self, config: Config, job_id: str | None, say: Callable[[str], None]) -> None:
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        pass

    def begin(self, model: Architecture, dtype: str, done: int, total: int) -> None:
        """At the start and after each restart, before the models load. Steps after `done` will be taken again."""

    def receive(self, worker: Hello, usage: Usage) -> None:
        """Called by one thread per worker."""

    @contextlib.contextmanager
    def step(self, row: Row) -> Iterator[None]:
        """Around each step, which fills in `row`. It adds `step_time` and the other measurements."""
        import time

        started = time.perf_counter()
        yield
        row["step_time"] = time.perf_counter() - started

    def log(self, row: Row) -> None:
        """Each row of logging.jsonl, for training or validation."""

    def samples(self, step: int, rows: list[Row]) -> None:
        """Each step's `prompt`, `completion` and `reward`."""

    def event(self, kind: str, text: str) -> None:
        """Such as a restart or a requeue."""
