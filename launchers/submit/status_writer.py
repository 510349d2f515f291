"""A thread of the controller that keeps status.json current, and answers `cancel` and `stacks`.

Requests are files in the run folder, the one thing that a login node is sure to share with the job.
"""

import contextlib
import os
import shutil
import signal
import threading
import time
from pathlib import Path
from typing import Self

from launchers.submit.run_lock import RunLock, Status
from suite.common import debugger
from suite.common.json_log import replace_text
from suite.config.placement import role_order
from suite.controller.control import CANCELLED, Control
from suite.rpc import faults

REQUESTS = ".requests"
CANCEL, ABORT, STACKS, ANSWER = "cancel", "abort", "stacks-", "answer-"
_POLL_SECONDS = 0.25
_STATUS_SECONDS = 1


class StatusWriter:
    def __init__(self, folder: Path, occupancy: RunLock, control: Control) -> None:
        self._requests, self._occupancy, self._control = folder / REQUESTS, occupancy, control
        self._ended, self._thread = threading.Event(), threading.Thread(target=self._attend, daemon=True)

    def __enter__(self) -> Self:
        shutil.rmtree(self._requests, ignore_errors=True)
        self._requests.mkdir(exist_ok=True)
        self._control.watch()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._thread.join()
        if self._occupancy.update(self._status()):
            shutil.rmtree(self._requests, ignore_errors=True)

    def _attend(self) -> None:
        written, successor = 0.0, None
        while not self._ended.wait(_POLL_SECONDS):
            self._control.follow_folder()
            with contextlib.suppress(OSError):
                self._answer({path.name for path in self._requests.iterdir()})
            self._control.watch()
            handed_over = self._control.progress.get("successor") != successor  # this job has only seconds left
            if handed_over or time.monotonic() - written > _STATUS_SECONDS:
                written, successor = time.monotonic(), self._control.progress.get("successor")
                if not self._occupancy.update(self._status()):
                    print("Error: another run has taken over the folder, so this one ends.", flush=True)
                    os._exit(1)  # cleaning up would touch the other's files; the workers end with their connections

    def _answer(self, requests: set[str]) -> None:
        control = self._control
        if requests & {CANCEL, ABORT}:
            control.reason = CANCELLED
            if ABORT in requests or not control.trained:
                os.kill(os.getpid(), signal.SIGINT)
        for name in (name for name in requests if name.startswith(STACKS)):
            (self._requests / name).unlink()
            workers = faults.describe_stacks(control.processes.stacks()) if control.processes else ""
            text = f"controller (pid {os.getpid()}):\n{debugger.main_stack()}{workers}"
            replace_text(self._requests / name.replace(STACKS, ANSWER), [text])

    def _status(self) -> Status:
        workers, pools = [], dict[str, Status]()
        processes = self._control.processes
        groups = processes.groups() if processes else []
        placed = [(worker, job_id) for group, job_id in groups for worker in group.all]
        for worker, job_id in sorted(placed, key=lambda each: (role_order(each[0].pool.name), each[0].rank)):
            pool = pools.setdefault(worker.pool.name, {"roles": list(worker.pool.roles), "phase": "wait"})
            with contextlib.suppress(IndexError):
                pool["phase"] = worker.awaited[0].phase
            if worker.channel:
                hello = worker.hello.result()
                place: Status = {"rank": worker.rank, "host": hello.node, "pid": hello.pid}
                if job_id is not None:
                    place |= {"joined": True, "job_id": job_id or None}
                workers.append({"roles": pool["roles"], "pool": worker.pool.name} | place)
        found: Status = {"stopping": self._control.reason or "", "pools": pools, "workers": workers}
        if processes and (replicas := processes.replicas) is not None:
            found["replicas"] = replicas
        return self._control.progress | found
