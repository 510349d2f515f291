"""Merging checkpoints' adapters into the base model, in a thread, so that training goes on meanwhile."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from suite.checkpoint.checkpoints import Checkpoint


class Merges:
    """One runs at a time, and only `start_next` starts one. In between, its caller may delete checkpoints."""

    def __init__(self, base: Path) -> None:
        self._base = base
        self._waiting: dict[Path, Checkpoint] = {}
        self._running: Future[None] | None = None
        self._cancelled = threading.Event()
        self._thread = ThreadPoolExecutor(1, "merge")

    @property
    def running(self) -> bool:
        """Until `idle` has seen its end."""
        return self._running is not None

    def add(self, checkpoint: Checkpoint) -> None:
        self._waiting[checkpoint.path] = checkpoint

    def start_next(self) -> bool:
        """False if none is left."""
        while self._waiting:
            checkpoint = self._waiting.pop(next(iter(self._waiting)))
            if checkpoint.path.exists() and not checkpoint.merged.exists():
                self._running = self._thread.submit(checkpoint.export, checkpoint.merged, self._base, self._cancelled)
                return True
        return False

    def idle(self, wait: bool) -> bool:
        """It raises what the last merge has raised."""
        if self._running and (wait or self._running.done()):
            ended, self._running = self._running, None
            ended.result()
        return self._running is None

    def close(self) -> None:
        """A merge that is under way stops at its next weight, and leaves nothing behind."""
        self._cancelled.set()
        self._thread.shutdown()
