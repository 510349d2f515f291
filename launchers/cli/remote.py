"""`cancel` and `stacks`: asking a running controller for something, through files in its folder."""

import contextlib
import secrets
import time
from pathlib import Path

from launchers.cli.status import describe, open_status, status_of
from launchers.slurm import cluster
from launchers.slurm.job_state import Pace, job_state
from launchers.submit.run_lock import current_job, is_alive
from launchers.submit.spare_jobs import cancel_waiting
from launchers.submit.status_writer import ABORT, ANSWER, CANCEL, REQUESTS, STACKS
from suite.checkpoint.run_folder import ACTIVE, STATUS
from suite.common.errors import ConfigError, RunError
from suite.common.json_log import write_json
from suite.telemetry.display import printable

_ANSWER_SECONDS = 90  # NFS may show a new file a minute late


def stacks(run: Path) -> str:
    if (state := status_of(run)["state"]) != "running":
        raise ConfigError(f"{run} is {state}, so it has no stacks. `hetsuite logs` shows what it wrote.")
    token, deadline = secrets.token_hex(4), time.monotonic() + _ANSWER_SECONDS
    request, answer = (run / REQUESTS / f"{kind}{token}" for kind in (STACKS, ANSWER))
    request.touch()
    while not answer.exists():
        if time.monotonic() > deadline or open_status(run)["state"] != "running":
            raise RunError(f"the controller of {run} did not answer. `hetsuite status` says whether it still runs.")
        time.sleep(0.2)
    text = answer.read_text(encoding="utf-8")
    answer.unlink()
    return printable(text)


def cancel(run: Path, save: bool) -> str:
    """Return once the run has ended. An interactive allocation stays."""
    if not is_alive(run, status := open_status(run)):
        return f"There is nothing to cancel.\n{describe(status_of(run))}"
    if save and status["state"] == "running":
        print("Waiting for the run to save its step. To stop it at once, add --no-save.", flush=True)
    pace, told_slurm = Pace(), False
    while (status := open_status(run))["state"] in ACTIVE:
        with contextlib.suppress(FileNotFoundError):  # no controller is listening
            (run / REQUESTS / (CANCEL if save else ABORT)).touch()
        job_id, running = current_job(status), status["state"] == "running"
        if not job_id or pace.is_due(hurry=told_slurm or not (save and running)):
            job = job_state(job_id) if job_id else None
            if not is_alive(run, status, {job_id: job}.get):
                status = open_status(run)
                break
            saving = save and running and job and job.running
            if job_id and (job.batch if job else not running) and not saving:
                cluster.ask("scancel", job_id)
                told_slurm = True
        time.sleep(0.2)
    if status["state"] in ACTIVE:
        write_json(run / STATUS, status | {"state": "cancelled", "workers": []})
        cancel_waiting(run)
    return describe(status_of(run))
