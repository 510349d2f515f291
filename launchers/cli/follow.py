"""`submit --wait`: showing a job's output until the run ends, over requeues and successors."""

import contextlib
import sys
import time

from launchers.cli.logs import Tail
from launchers.slurm import cluster
from launchers.slurm.job import slurm_log
from launchers.slurm.job_state import JobState, job_state
from launchers.submit.run_lock import current_job
from suite.checkpoint.run_folder import read_status
from suite.common.errors import RunError
from suite.config.config import Config

_EXIT_STATUS = {"completed": 0, "failed": 1, "refused": 2}


def follow(config: Config, job_id: str) -> int:
    """Return the run's exit status. Ctrl-C cancels the job; a lost terminal leaves it running."""
    try:
        while True:
            job = _show(config, job_id)
            status = read_status(config.run.output_dir)
            line = [*status.get("earlier_jobs", []), status.get("job_id"), current_job(status)]
            if job_id not in line or job_id == line[-1]:
                break
            job_id = next(str(later) for later in line[line.index(job_id) :] if later != job_id)
    except KeyboardInterrupt:
        cluster.ask("scancel", job_id)
        print(f"Cancelled job {job_id}.", file=sys.stderr)
        raise
    if status.get("job_id") == job_id and status["state"] in _EXIT_STATUS:
        return _EXIT_STATUS[status["state"]]
    if job.state == "COMPLETED":  # a shared file system may show the file late
        return 0
    print(f"Job {job_id} ended: {job}. Submit the same config to resume.", file=sys.stderr)
    return 1


def _show(config: Config, job_id: str) -> JobState:
    log, started = Tail(slurm_log(config, job_id)), time.monotonic()
    while True:
        job = job_state(job_id)  # a busy slurmctld is no reason to stop following
        for line in log.read():
            print(line, flush=True)
        if job and job.ended:
            return job
        if job and job.stuck:
            with contextlib.suppress(RunError):  # it complains of the component that is pending, and works
                cluster.ask("scontrol", "requeue", job_id)
        time.sleep(min(10, 1 + (time.monotonic() - started) / 60))  # spare a shared slurmctld
