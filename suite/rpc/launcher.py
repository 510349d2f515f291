"""What the controller needs from whoever starts its workers."""

import contextlib
import os
import signal
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

from msgspec import Struct

from suite.config.placement import Pool

TICKET = "HETSUITE_WORKER"  # in the environment, since other users can read a command line


class Ticket(Struct, frozen=True):
    """All that a worker knows at its start."""

    address: str
    port: int
    secret: str
    pool: str
    logs: str
    rank: int | None = None  # None: srun's, counted from `first_rank`
    first_rank: int = 0  # of those that start together
    first_local_rank: int = 0  # the place of that one among its pool's workers on its node


def worker_log(logs: Path, pool: str, rank: int) -> Path:
    return logs / f"{pool}-{rank}.log"


class Process(Protocol):
    """The leader of its own process group."""

    pid: int

    def poll(self) -> int | None: ...


def end_processes(processes: Iterable[Process], patience: float) -> None:
    """They get so many seconds to end by themselves."""
    running = set(processes)
    for number, seconds in ((signal.SIGCONT, patience), (signal.SIGTERM, 7), (signal.SIGKILL, 5)):
        for process in running:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, number)
        deadline = time.monotonic() + seconds
        while (running := {p for p in running if p.poll() is None}) and time.monotonic() < deadline:
            time.sleep(0.02)


class Launcher(Protocol):
    address: str  # of the controller's interface that the workers can reach
    job_id: str | None

    @property
    def outside_address(self) -> str:
        """Of the one that other jobs can reach."""

    def start(self, pool: Pool, ticket: Ticket, ranks: range) -> list[Process]:
        """Start all of the pool's ranks, or those of one replica. The ticket says what the first of them is called.

        Return one process per rank, in order; one for all; or none, if they belong to another job.
        """

    def first_gpu(self, pool: Pool, node: str) -> int:
        """Where the pool's GPUs start among those that its workers see on the node."""
