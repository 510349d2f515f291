"""status.json keeps a second run out of a folder. Shared file systems may lack locks, so its owner touches it."""

import contextlib
import os
import shutil
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil

from launchers.slurm.job_state import JobState, job_state
from suite.checkpoint.checkpoints import Checkpoints
from suite.checkpoint.run_folder import ACTIVE, FORMAT_VERSION, STATUS, make_folder, read_status, write_arguments
from suite.common.errors import ConfigError
from suite.common.json_log import write_json
from suite.config.config import Config

Status = dict[str, Any]
AskJob = Callable[[str], JobState | None]
_OWNER = ("job_id", "host", "pid", "process_start", "requeues")
_HEARTBEAT_SECONDS = 10
_SILENCE_SECONDS = 120  # after which a run on another machine counts as dead
_CLAIM_SECONDS = 60


def current_job(status: Status) -> str | None:
    return status.get("successor") or status.get("job_id")


def is_alive(folder: Path, status: Status, ask: AskJob = job_state) -> bool:
    """Whether the run is going, or waits in the queue."""
    if status.get("state") not in ACTIVE:
        return False
    running, here = status["state"] == "running", status.get("host") == socket.gethostname()
    if running and here and _process_start(status.get("pid", -1)) == status.get("process_start"):
        return True
    job = ask(job_id) if (job_id := current_job(status)) else None
    if job and job.parts and (job.ended or job.batch):  # an interactive allocation outlives its runs
        return not job.ended
    if job_id and not job and not running and shutil.which("squeue"):
        return True  # until Slurm answers
    return running and not here and time.time() - (folder / STATUS).stat().st_mtime < _SILENCE_SECONDS


def check_free(config: Config) -> None:
    make_folder(config)
    folder = config.run.output_dir
    if is_alive(folder, status := read_status(folder)):
        job_id = current_job(status)
        owner = f"job {job_id}" if job_id else f"process {status.get('pid')} on {status.get('host')}"
        raise ConfigError(
            f"{config.name}: {folder} is in use by {owner}. Stop that run with `hetsuite cancel`, or choose another "
            f"`output_dir`; if it was killed on another machine, the folder is free after {_SILENCE_SECONDS} s."
        )


def record_queued(config: Config, job_id: str, after: Mapping[str, str] | None = None) -> None:
    """`after` has the runs that it waits for, each with its job."""
    with _claim(folder := make_folder(config).parent):
        if read_status(folder).get("job_id") != job_id:  # else it has started already
            check_free(config)
            status = {"format_version": FORMAT_VERSION, "state": "queued", "job_id": job_id}
            write_json(folder / STATUS, status | ({"after": after} if after else {}))
            if not Checkpoints(folder).latest():  # for `status`, and for the jobs that are queued behind it
                write_arguments(config, config.model.torch_dtype)


class RunLock:
    """This process's hold on the run folder."""

    def __init__(self, config: Config, job_id: str | None) -> None:
        make_folder(config)
        self._folder, self._touched = config.run.output_dir, 0.0
        self.fruitless = 0  # the run's allocations in a row, before this one, that wrote no checkpoint
        requeues = int(os.environ.get("SLURM_RESTART_COUNT", 0))
        owner = job_id, socket.gethostname(), os.getpid(), _process_start(os.getpid()), requeues
        self._status: Status = {"format_version": FORMAT_VERSION, "state": "running"}
        self._status |= zip(_OWNER, owner, strict=True)
        with _claim(self._folder):
            before = self._before = read_status(self._folder)
            own_job = job_id is not None and job_id == current_job(before)
            self.awaited: dict[str, str] = before.get("after", {}) if own_job else {}
            heir = before.get("state") != "running" or "successor" in before or requeues > before.get("requeues", 0)
            if own_job and heir:
                earlier = [*before.get("earlier_jobs", []), before["job_id"]]
                self._status["earlier_jobs"] = [job for job in earlier if job != job_id]
                self.fruitless = 0 if before.get("saves") or "pid" not in before else before.get("fruitless", 0) + 1
            elif not (own_job and self._has_died(before)):
                check_free(config)
            write_json(self._folder / STATUS, self._status)

    def update(self, values: Status) -> bool:
        """Return whether the folder is still ours: a run that was taken for dead must not write again."""
        changed = self._status | values != self._status
        if not changed and time.monotonic() - self._touched < _HEARTBEAT_SECONDS:
            return True
        self._status |= values
        self._touched, found = time.monotonic(), read_status(self._folder)
        if found and any(found.get(key) != self._status[key] for key in _OWNER):
            return False
        with contextlib.suppress(OSError):  # a full disk must not hide the error that it causes elsewhere
            write_json(self._folder / STATUS, self._status) if changed else os.utime(self._folder / STATUS)
        return True

    def end(self, state: str, message: str) -> None:
        """A refusal changes nothing in the folder. Only a job records it, for `submit --wait` to read."""
        if state == "refused" and self._before and not self._status["job_id"]:
            write_json(self._folder / STATUS, self._before)
        else:
            self.update({"state": state, "message": message, "workers": []})

    def _has_died(self, status: Status) -> bool:
        """An earlier run of this same job, as in a script that runs again after a kill."""
        return status["host"] == socket.gethostname() and _process_start(status["pid"]) != status["process_start"]


@contextlib.contextmanager
def _claim(folder: Path) -> Iterator[None]:
    """Around reading and replacing status.json. Making a folder is atomic on every shared file system."""
    claim, started = folder / ".claim", time.monotonic()
    while time.monotonic() - started < _CLAIM_SECONDS:  # after that, its maker has died
        with contextlib.suppress(FileExistsError):
            claim.mkdir()
            break
        time.sleep(0.05)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            claim.rmdir()


def _process_start(pid: int) -> int | None:
    """In seconds after boot. With the pid, it tells a process from a later one that got the same number."""
    try:
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else round(process.create_time() - psutil.boot_time())
    except (psutil.Error, ValueError):
        return None
