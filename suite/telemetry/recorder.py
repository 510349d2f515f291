"""The controller's record of a run, over all its restarts."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Self

from suite.config.config import Config
from suite.models.architecture import Architecture
from suite.runtime.messages import Hello
from suite.telemetry import report
from suite.telemetry.journal import Row
from suite.telemetry.usage import Usage


class Recorder:
    """It changes no file before `begin`, since the run may still be refused."""

    def __init__(self, config: Config, job_id: str | None, say: Callable[[str], None]) -> None:
        self._folder, self._begun = config.run.output_dir, False
        self._memory: dict[str, int] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if self._begun:
            with contextlib.suppress(OSError):
                report.write_report(self._folder)

    def begin(self, model: Architecture, dtype: str, done: int, total: int) -> None:
        """At the start and after each restart, before the models load. Steps after `done` will be taken again."""
        self._begun = True

    def receive(self, worker: Hello, usage: Usage) -> None:
        """Called by one thread per worker."""
        for name, peak in usage.work.memory.items() if usage.work else ():
            self._memory[name] = max(peak, self._memory.get(name, 0))

    @contextlib.contextmanager
    def step(self, row: Row) -> Iterator[None]:
        """Around each step, which fills in `row`. It adds `step_time` and the other measurements."""
        import time

        self._memory = {}
        started = time.perf_counter()
        yield
        row["step_time"] = time.perf_counter() - started
        row |= {f"{name}_memory_gib": peak / 2**30 for name, peak in dict(self._memory).items()}

    def log(self, row: Row) -> None:
        """Each row of logging.jsonl, for training or validation."""

    def samples(self, step: int, rows: list[Row]) -> None:
        """Each step's `prompt`, `completion` and `reward`."""

    def event(self, kind: str, text: str) -> None:
        """Such as a restart or a requeue."""
