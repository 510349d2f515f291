"""A run's life inside a Slurm job: the deadline, the warnings, and going on in another job."""

import os
import signal
import threading
import time
from collections.abc import Callable

from launchers.slurm import cluster
from launchers.slurm.job_state import JobState, has_lost_nodes, job_state
from suite.common.errors import ConfigError, RunError
from suite.controller.control import CANCELLED, LOST_NODE, Control, got

_DEADLINE_SECONDS = 120  # between two questions, since an administrator may move the limit
_MOST_FRUITLESS = 5  # allocations in a row without a new checkpoint


class JobControl(Control):
    def __init__(self, job_id: str, requeue: bool, submit_successor: Callable[[], str] | None) -> None:
        super().__init__()
        self._job_id, self._requeue, self._submit_successor = job_id, requeue, submit_successor
        self._requeues = int(os.environ.get("SLURM_RESTART_COUNT", 0))
        self._asked, self._terminated = -float("inf"), False
        self._handing_over = threading.Lock()

    def signalled(self, number: int) -> None:
        super().signalled(number)
        self._terminated |= number == signal.SIGTERM

    def watch(self) -> None:
        """A job that is ending has only seconds left, so its successor cannot wait for the save."""
        if self._terminated or time.monotonic() - self._asked > _DEADLINE_SECONDS:
            terminated, self._terminated, self._asked = self._terminated, False, time.monotonic()
            if job := job_state(self._job_id):
                self.deadline = None if job.seconds_left is None else self._asked + job.seconds_left
                if terminated and not job.running:
                    self._goes_on(job)

    def after_fault(self) -> None:
        if not (job := job_state(self._job_id)):
            return
        if self.reason == got(signal.SIGTERM) and job.running and not job.evicted:
            self.reason = None  # srun's, to the other ranks of one that died
        if not job.running:
            self.reason = self.reason or f"job {self._job_id} is ending"
        elif has_lost_nodes(job):
            self.reason = self.reason or LOST_NODE

    def carry_on(self, record: Callable[[], None]) -> bool:
        job = self._insist()
        if job and job.batch and job.running and self._requeue and not self._is_futile(job):
            record()
            try:
                cluster.ask("scontrol", "requeue", self._job_id)
                return True
            except RunError as error:
                print(f"Note: {error}", flush=True)
                job = self._insist()  # it may have taken effect all the same
        return bool(job and job.batch and self._goes_on(job))

    def _insist(self) -> JobState | None:
        """A busy slurmctld must not end the run for good."""
        for pause in (0, 2, 5, 10, 20, 30, 60):
            time.sleep(pause)
            if job := job_state(self._job_id):
                return job
        return None

    def _is_futile(self, job: JobState) -> bool:
        """Whether another job would only fare the same."""
        tried_enough = self.progress.get("fruitless", 0) + 1 >= _MOST_FRUITLESS
        return not self.progress.get("saves") and (tried_enough or job.seconds_left == 0)

    def _goes_on(self, job: JobState) -> bool:
        """Whether Slurm has requeued the job, or it has a successor."""
        with self._handing_over:
            if "successor" in self.progress or job.restarts > self._requeues:
                return True
            if self.reason == CANCELLED or not (self._submit_successor and (job.running or job.evicted)):
                return False
            try:
                if self._is_futile(job):
                    raise RunError("The run wrote no checkpoint in its time: raise `slurm.time`, or see its logs.")
                self.progress["successor"] = self._submit_successor()
            except (ConfigError, RunError, OSError) as error:
                print(f"Warning: the run will not go on by itself. {error}", flush=True)
                return False
            print(f"Job {self.progress['successor']} will go on from the last checkpoint.", flush=True)
            return True
