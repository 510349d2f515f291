"""`submit --wait`: showing a job's output until the run ends, over requeues and successors."""

import contextlib
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from launchers.cli.logs import Tail
from launchers.cli.status import status_of
from launchers.slurm import cluster
from launchers.slurm.job import slurm_log
from launchers.slurm.job_state import JobState, Pace, job_state
from launchers.submit.run_lock import current_job
from suite.checkpoint.run_folder import ACTIVE, read_status
from suite.common.errors import RunError
from suite.config.config import Config
from suite.telemetry.display import printable

_EXIT_STATUS = {"completed": 0, "failed": 1, "refused": 2}


def follow(jobs: Sequence[tuple[Config, str]]) -> int:
    """Show one after the other, and return the worst exit status.

    Ctrl-C cancels the jobs; a lost terminal leaves them running.
    """
    worst = 0
    for index, (config, job_id) in enumerate(jobs):
        try:
            worst = max(worst, _follow_run(config, job_id))
        except KeyboardInterrupt:
            left = [_line_of(config.run.output_dir, job_id)[-1] for config, job_id in jobs[index:]]
            cluster.ask("scancel", *left)
            print(f"Cancelled job {', '.join(left)}.", file=sys.stderr)
            raise
    return worst


def _follow_run(config: Config, job_id: str) -> int:
    folder = config.run.output_dir
    job = _show(config, job_id)
    while successors := _line_of(folder, job_id)[1:]:
        job = _show(config, job_id := successors[0])
    status = read_status(folder)
    if status.get("job_id") == job_id and status["state"] in _EXIT_STATUS:
        return _EXIT_STATUS[status["state"]]
    if job.state == "COMPLETED":  # a shared file system may show the file late
        return 0
    reason = status_of(folder, {job_id: job}.get).get("message") if "after" in status else None
    print(printable(f"Job {job_id} ended: {job}. {reason or 'Submit the same config to resume.'}"), file=sys.stderr)
    return 1


def _line_of(folder: Path, job_id: str) -> list[str]:
    """The job, and those that followed it."""
    status = read_status(folder)
    line = list(
        dict.fromkeys(filter(None, [*status.get("earlier_jobs", []), status.get("job_id"), current_job(status)]))
    )
    return line[line.index(job_id) :] if job_id in line else [job_id]


def _show(config: Config, job_id: str) -> JobState:
    log, pace = Tail(slurm_log(config, job_id)), Pace()
    while True:
        status = read_status(config.run.output_dir)
        ending = status.get("state") not in ACTIVE or current_job(status) != job_id
        job = job_state(job_id) if pace.is_due(hurry=ending) else None  # a busy slurmctld is no reason to stop
        for line in log.read():
            print(line, flush=True)
        if job and job.ended:
            return job
        if job and job.stuck:
            with contextlib.suppress(RunError):  # it complains of the component that is pending, and works
                cluster.ask("scontrol", "requeue", job_id)
        time.sleep(0.5)
