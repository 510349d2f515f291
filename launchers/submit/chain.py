"""A job that waits for other runs.

It depends on their jobs with `afterok`, which lasts through requeues. A job that submits a successor hands its
dependants on to it. If one ends in any other way, Slurm cancels the job that waits.
"""

import os
import re
import shlex
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from launchers.slurm import cluster
from launchers.slurm.job_state import job_state
from launchers.submit.run_lock import Status, current_job, is_alive
from suite.checkpoint.checkpoints import Checkpoints
from suite.checkpoint.earlier_runs import references
from suite.checkpoint.run_folder import ACTIVE, read_status
from suite.common.errors import ConfigError, RunError
from suite.config.config import Config

Awaited = dict[str, str]  # a job's id, by its run's folder

_LATE_FILE_SECONDS = 90  # NFS may show a new file a minute late


def awaited_jobs(config: Config, runs: Sequence[Path]) -> Awaited:
    """Those of the runs that have not completed yet. Refuse a job that would wait for ever, or start too soon."""
    awaited = {}
    for run in (run.resolve() for run in runs):
        if run == config.run.output_dir.resolve():
            raise ConfigError(f"{config.name}: {run} cannot wait for itself. Give the later run another `output_dir`.")
        if job_id := _job_to_wait_for(run):
            awaited[str(run)] = job_id
    if awaited and any(
        option.startswith("--dependency") for pool in config.pools for option in pool.slurm.sbatch_options
    ):
        raise ConfigError(f"{config.name}: --after would replace the --dependency in `slurm.sbatch_options`. Keep one.")
    for key, (run, _) in references(config).items():
        if (
            read_status(run).get("state") in ACTIVE
            and not Checkpoints(run).latest()
            and run not in _all_before(awaited)
        ):
            problem = f"`{key}` names a checkpoint of {run}, which has none yet"
            raise ConfigError(f"{config.name}: {problem}. To wait for it, add --after {shlex.quote(str(run))}")
    return awaited


def _job_to_wait_for(run: Path) -> str | None:
    status = read_status(run)
    if "state" not in status:
        raise ConfigError(
            f"--after {run}: this is not a run's folder. Submit that run first, and give its `output_dir`."
        )
    if not is_alive(run, status):
        if (state := read_status(run)["state"]) == "completed":
            return None
        ended = "lost" if state in ACTIVE else state
        raise ConfigError(
            f"--after {run}: that run has ended as {ended}, and will not complete. Submit it again first."
        )
    job = job_state(job_id) if (job_id := current_job(status)) else None
    if not job_id or (job and not job.batch):
        raise ConfigError(
            f"--after {run}: that run is not a batch job, so Slurm cannot wait for it. Submit when it ends."
        )
    return job_id


def _all_before(awaited: Mapping[str, str]) -> set[Path]:
    """The runs, and those that they wait for in turn."""
    found: set[Path] = set()
    pending = list(map(Path, awaited))
    while pending:
        found.add(run := pending.pop())
        pending += set(map(Path, read_status(run).get("after", ()))) - found
    return found


def dependency_options(awaited: Awaited) -> list[str]:
    return [f"--dependency=afterok:{':'.join(awaited.values())}", "--kill-on-invalid-dep=yes"] if awaited else []


def hand_over(job_id: str, successor: str) -> None:
    """Have all of the user's jobs that wait for this job to succeed wait for its successor."""
    try:
        listing = cluster.ask("squeue", "--noheader", "--all", f"--user={os.getuid()}", "--states=PD", "--format=%i %E")
        for waiting, _, conditions in (line.partition(" ") for line in listing.splitlines()):
            conditions = re.sub(r"\(\w+\)", "", conditions.strip())  # such as (unfulfilled)
            if (changed := re.sub(rf"\bafterok:{job_id}\b", f"afterok:{successor}", conditions)) != conditions:
                cluster.ask("scontrol", "update", f"JobId={waiting}", f"Dependency={changed}")
    except RunError as error:
        print(f"Warning: jobs that wait for this run may be cancelled, and need submitting again. {error}", flush=True)


def catch_up(awaited: Awaited) -> None:
    """For a successor that was submitted just before the job that waits, and so did not see it."""
    for run, job_id in awaited.items():
        if (status := read_status(Path(run))) and (latest := current_job(status)) and latest != job_id:
            hand_over(job_id, latest)


def check_completed(awaited: Awaited) -> None:
    """At the start. A batch script of the user's own may succeed although its run did not."""
    deadline = time.monotonic() + _LATE_FILE_SECONDS
    for run in awaited:
        while (state := read_status(Path(run)).get("state")) in ACTIVE and time.monotonic() < deadline:
            time.sleep(1)
        if state != "completed":
            raise ConfigError(
                f"this job was to follow {run}, which is {state or 'gone'}. Submit it again after that run."
            )


def unfinished(status: Status) -> list[str]:
    """The runs for which a queued one still waits."""
    return [run for run in status.get("after", ()) if read_status(Path(run)).get("state") != "completed"]


def failed_before(status: Status) -> Path | None:
    """The run whose end made Slurm cancel this one."""
    for run, job_id in status.get("after", {}).items():
        earlier = read_status(Path(run))
        submitted_again = job_id not in (*earlier.get("earlier_jobs", ()), earlier.get("job_id"), current_job(earlier))
        if submitted_again or (earlier["state"] != "completed" and not is_alive(Path(run), earlier)):
            return Path(run)
    return None
