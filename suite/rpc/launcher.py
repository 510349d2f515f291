"""What the controller needs from whoever starts its workers."""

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
    rank: int | None = None  # None: srun's


def worker_log(logs: Path, pool: str, rank: int) -> Path:
    return logs / f"{pool}-{rank}.log"


class Process(Protocol):
    """The leader of its own process group."""

    pid: int

    def poll(self) -> int | None: ...


class Launcher(Protocol):
    address: str  # of the controller's interface that the workers can reach
    job_id: str | None

    def start(self, pool: Pool, ticket: Ticket) -> list[Process]:
        """One process per rank, in order; or one for the whole pool."""

    def first_gpu(self, pool: Pool, node: str) -> int:
        """Where the pool's GPUs start among those that its workers see on the node."""
