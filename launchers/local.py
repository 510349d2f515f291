"""Workers as child processes on this machine."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from suite.config.placement import Pool
from suite.runtime.launcher import TICKET, Process, Ticket

# -P keeps the user's folder off the module path, where a file such as random.py would break the worker.
WORKER = (sys.executable, "-u", "-P", "-m", "suite.runtime.worker")


def spawn(command: Sequence[str], ticket: Ticket, threads: int, environment: Mapping[str, str] = os.environ) -> Process:
    """In a session of its own, so that Ctrl-C reaches only the controller, which then ends it."""
    variables = {"OMP_NUM_THREADS": str(max(1, threads)), **environment, TICKET: msgspec.json.encode(ticket).decode()}
    with (Path(ticket.logs) / f"{ticket.pool}-start.log").open("a") as log:
        return subprocess.Popen(
            command, env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )


class LocalLauncher:
    address = "127.0.0.1"
    job_id: str | None = None

    def __init__(self, pools: Sequence[Pool], command: Sequence[str] = WORKER) -> None:
        self._pools, self._command = list(pools), command

    def start(self, pool: Pool, ticket: Ticket) -> list[Process]:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        threads = min(cores // pool.gpus, 16)  # pools take turns, so each may use all the cores
        return [spawn(self._command, msgspec.structs.replace(ticket, rank=rank), threads) for rank in range(pool.gpus)]

    def first_gpu(self, pool: Pool, node: str) -> int:
        return sum(earlier.gpus for earlier in self._pools[: self._pools.index(pool)])
