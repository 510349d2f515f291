"""Workers as child processes on this machine."""

import itertools
import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from launchers.start.environment import worker_command
from suite.config.placement import Pool
from suite.rpc.launcher import TICKET, Process, Ticket


def spawn(command: Sequence[str], ticket: Ticket, threads: int, environment: Mapping[str, str] = os.environ) -> Process:
    """In a session of its own, so that Ctrl-C reaches only the controller, which then ends it."""
    variables = {"OMP_NUM_THREADS": str(max(1, threads)), **environment, TICKET: msgspec.json.encode(ticket).decode()}
    with (Path(ticket.logs) / f"{ticket.pool}-start.log").open("a") as log:
        return subprocess.Popen(
            command, env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )


def tickets_of(ticket: Ticket, ranks: range) -> list[Ticket]:
    first = msgspec.structs.replace(ticket, first_local_rank=ranks.start)
    return [msgspec.structs.replace(first, rank=ticket.first_rank + number) for number in range(len(ranks))]


class LocalLauncher:
    address = outside_address = "127.0.0.1"
    job_id: str | None = None

    def __init__(self, pools: Sequence[Pool], command: Sequence[str] = (), at_once: bool = False) -> None:
        """Pools that take turns each use all the cores; `at_once`, they share them."""
        self._pools, self._command, self._at_once = list(pools), command, at_once

    def start(self, pool: Pool, ticket: Ticket, ranks: range) -> list[Process]:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        sharing = self._pools if self._at_once else [pool]
        threads = min(cores // sum(each.gpus for each in sharing), 16)
        command = self._command or worker_command(pool)
        tickets = tickets_of(ticket, ranks)
        return [spawn(command, each, threads, os.environ | pool.slurm.env) for each in tickets]

    def first_gpu(self, pool: Pool, node: str) -> int:
        return sum(earlier.gpus for earlier in itertools.takewhile(lambda each: each.name != pool.name, self._pools))
