"""The body of a job of samplers alone. It offers its replicas to a run, through all its restarts and requeues."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable

from launchers.slurm.job_state import Pace, job_state
from launchers.start.local import LocalLauncher
from launchers.start.srun import SrunLauncher
from launchers.submit.allocation import JobControl
from launchers.submit.run import handling, interruptible
from launchers.submit.run_lock import current_job, is_alive
from suite.checkpoint.run_folder import ACTIVE, read_status
from suite.common.errors import RunError
from suite.config.config import Config
from suite.controller.control import Control
from suite.rpc.channel import Channel, WrongSecret, connect
from suite.rpc.joining import Admission, Dismissal, Offer, read_credential
from suite.rpc.launcher import Launcher, end_processes

_POLL_SECONDS = 0.5
_IDLE_SECONDS = 300  # for which it holds its GPUs while the run waits in the queue, or cannot be reached


def serve(
    config: Config, job_id: str | None = None, submit_successor: Callable[[str | None], str] | None = None
) -> None:
    """Until the run ends, or this job must. `submit_successor` takes a job that the new one is to start after."""
    (pool,) = config.pools
    control = Control()
    if job_id and submit_successor:
        control = JobControl(job_id, pool.slurm.requeue, lambda: submit_successor(None))
        control.progress["saves"] = 1  # such a job is worth repeating without any
    launcher: Launcher = SrunLauncher(config, job_id) if job_id else LocalLauncher(config.pools, at_once=True)
    replicas = _Replicas(config, launcher)
    with interruptible(), handling([signal.SIGUSR2, signal.SIGTERM], control.signalled):
        with contextlib.closing(replicas):
            awaited = _watch(config, control, replicas)
        if awaited and submit_successor:
            print(
                f"The run waits in the queue. Job {submit_successor(awaited)} will join it when it starts.", flush=True
            )
        elif control.reason:
            print(f"Leaving, since {control.reason}.", flush=True)
            control.carry_on(lambda: None)
        else:
            print("The run has ended.", flush=True)


def _watch(config: Config, control: Control, replicas: "_Replicas") -> str | None:
    """Return the run's job, if that is not worth waiting for."""
    folder, pace = config.run.output_dir, Pace()
    # When a replica was last attached, the status last read, and the run last seen in the queue.
    used = read = queued = time.monotonic()
    while not control.reason:
        time.sleep(_POLL_SECONDS)
        control.watch()
        replicas.check()
        if not (status := read_status(folder)) and time.monotonic() - read < _IDLE_SECONDS:
            continue  # on a shared file system, a read can fail while the file is being replaced
        read = time.monotonic()
        if status.get("state") not in ACTIVE:
            return None
        if replicas.attached:
            used = time.monotonic()
        elif not (job_id := current_job(status)) or pace.is_due():
            job = job_state(job_id) if job_id else None
            if not is_alive(folder, status, ask={job_id: job}.get):
                return None
            if job and job.state == "PENDING":
                queued = time.monotonic()
                if queued - used > _IDLE_SECONDS:
                    return job_id
            elif replicas.unreachable and time.monotonic() - max(used, queued) > _IDLE_SECONDS:
                raise RunError(f"cannot reach the run: {replicas.unreachable}. Set `slurm.interface` for both.")
    return None


class _Replicas:
    """A thread for each keeps offering it."""

    def __init__(self, config: Config, launcher: Launcher) -> None:
        self._config, self._launcher = config, launcher
        self._closed = threading.Event()
        self._failure: Exception | None = None
        self.attached: set[Channel] = set()
        self.unreachable: OSError | None = None
        size = config.replica_size
        shares = [range(first, first + size) for first in range(0, config.pools[0].gpus, size)]
        self._threads = [threading.Thread(target=self._keep_offering, args=(each,), daemon=True) for each in shares]
        for thread in self._threads:
            thread.start()

    def check(self) -> None:
        if self._failure and not any(thread.is_alive() for thread in self._threads):
            raise self._failure

    def close(self) -> None:
        self._closed.set()
        for thread in self._threads:
            thread.join(30)

    def _keep_offering(self, ranks: range) -> None:
        failures = 0
        while not self._closed.wait(_POLL_SECONDS):
            try:
                problem = self._offer(ranks)
                self.unreachable = None
            except WrongSecret:
                problem = "the run does not accept the credential in its folder"
            except OSError as error:  # the controller is between two attempts, or two jobs
                self.unreachable = error
                continue
            except Exception as error:  # or else the job would hold its GPUs with nothing to offer
                problem = str(error)
            failures = failures + 1 if problem else 0
            if failures > self._config.runtime.max_replica_restarts:
                self._failure = RunError(f"a replica failed to join {failures} times: {problem}")
                return

    def _offer(self, ranks: range) -> str | None:
        """Return once the replica has ended: with the reason, if it never came to sample."""
        if not (access := read_credential(self._config.run.output_dir)):
            return None
        (pool,) = self._config.pools
        with contextlib.ExitStack() as stack:
            channel = stack.enter_context(contextlib.closing(connect(access, Admission | Dismissal)))
            self.attached.add(channel)
            stack.callback(self.attached.remove, channel)
            channel.send(Offer(self._launcher.job_id))
            if isinstance(admission := channel.receive(), Dismissal):
                return admission.problem
            slurm = pool.slurm.model_copy(update={"env": admission.variables | pool.slurm.env})
            processes = self._launcher.start(pool.model_copy(update={"slurm": slurm}), admission.ticket, ranks)
            stack.callback(end_processes, processes, patience=0)
            print(f"Offered a replica, as rollout rank {admission.ticket.first_rank}.", flush=True)
            while not channel.has_news(_POLL_SECONDS):
                if self._closed.is_set():
                    return None
                if any(process.poll() is not None for process in processes):
                    channel.send(Offer(None))  # withdraws it
                    break
            return channel.receive().problem
