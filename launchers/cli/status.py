"""What a run is doing, from its folder and from squeue."""

import shlex
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path

from launchers.slurm.job_state import Pace, job_state
from launchers.submit import chain
from launchers.submit.run_lock import AskJob, Status, current_job, is_alive
from suite.checkpoint.checkpoints import Checkpoints
from suite.checkpoint.run_folder import ACTIVE, read_status
from suite.common.errors import ConfigError
from suite.telemetry.display import printable

_WORKERS_SHOWN = 16


def open_status(run: Path) -> Status:
    if "state" not in (status := read_status(run)):
        raise ConfigError(f"{run} has no status.json, so it is not a run's folder. Give the config's `output_dir`.")
    return status


def status_of(run: Path, ask: AskJob = job_state) -> Status:
    """status.json, corrected where the run has ended or been requeued without a last word."""
    status, last = open_status(run), Checkpoints(run).latest()
    job = ask(job_id) if (job_id := current_job(status)) else None
    alive = is_alive(run, status, lambda _: job)
    found = {"step": last.progress.step if last else 0, "workers": []} | status
    found |= {"job_id": job_id, "checkpoint": str(last.path) if last else None}
    if job:
        found["slurm"] = str(job)
        if job.stuck:
            found |= {
                "state": "stuck",
                "advice": f"Slurm requeued only part of the job. Run: scontrol requeue {job_id}",
            }
        elif alive and status["state"] == "running" and job.state == "PENDING":
            found["state"] = "requeued"
        elif not alive and status["state"] in ACTIVE and job.state == "CANCELLED":
            found["state"] = "cancelled"
    if alive and (awaited := chain.unfinished(status)):
        found |= {"state": "waiting", "message": f"It waits for {', '.join(awaited)} to complete."}
    elif not alive and status["state"] in ACTIVE and (earlier := chain.failed_before(status)):
        cause = read_status(earlier).get("message")
        reason = f"It waited for {earlier}, which ended without completing" + (f": {cause}" if cause else ".")
        return found | {"state": "cancelled", "message": reason, "advice": "Submit that run again, and then this one."}
    if found["state"] in ACTIVE and not alive:
        found["state"] = "lost"
    if found["state"] in ("lost", "failed", "stopped", "cancelled", "interrupted"):
        found["advice"] = "To resume, run or submit the same config again."
    if found["state"] in ("lost", "failed"):
        found["advice"] = f"`hetsuite logs {shlex.quote(str(run))}` says more. {found['advice']}"
    return found if found["state"] == "running" else found | {"workers": []}


def headline(status: Status) -> str:
    of_all = f"/{status['steps']}" if "steps" in status else ""
    parts = [status["state"], f"step {status['step']}{of_all}"]
    if name := next((name for name in ("reward", "loss") if status.get(name) is not None), None):
        parts.append(f"{name} {status[name]:.4g}")
    if status["state"] == "running":
        if "seconds_left" in status:
            parts.append(f"{timedelta(seconds=status['seconds_left'])} left")
        parts += [f"{'+'.join(pool['roles'])}: {pool['phase']}" for pool in status.get("pools", {}).values()]
    return "  ".join(parts)


def describe(status: Status) -> str:
    lines = [headline(status)]
    if status["job_id"]:
        lines.append(f"Job {status['job_id']}: {status.get('slurm', 'Slurm does not answer')}")
    lines += [f"{key.capitalize()}: {status[key]}" for key in ("requeues", "restarts", "checkpoint") if status.get(key)]
    if status["state"] == "running" and "replicas" in status:
        lines.append(f"Replicas: {status['replicas']}")
    workers = status["workers"]
    lines += map(_describe_worker, workers[:_WORKERS_SHOWN])
    if len(workers) > _WORKERS_SHOWN:
        lines.append(f"  and {len(workers) - _WORKERS_SHOWN} more, which --json lists")
    lines += [status[key] for key in ("message", "advice") if status.get(key)]
    return printable("\n".join(lines))


def _describe_worker(worker: Status) -> str:
    line = f"  {'+'.join(worker['roles'])} rank {worker['rank']}: {worker['host']}, pid {worker['pid']}"
    if worker.get("joined"):
        line += f", joined from job {worker['job_id']}" if worker["job_id"] else ", joined"
    return line


def watch(runs: Sequence[Path], look: Callable[[], list[Status]], show: Callable[[list[Status]], str]) -> None:
    """Until the runs end: text that changes on a terminal, and is printed at each change elsewhere.

    `look` asks Slurm. In between, only the runs' files are read.
    """
    from rich.console import Console
    from rich.live import Live

    console, shown = Console(markup=False, highlight=False, emoji=False), ""
    pace, states = Pace(), list[str | None]()
    with Live(console=console, auto_refresh=False, transient=True) as live:
        while True:
            files = [read_status(run) for run in runs]
            now = [file.get("state") for file in files]
            if not any(map(current_job, files)) or pace.is_due(hurry=now != states):
                found, states = look(), now
                if not any(status["state"] in (*ACTIVE, "waiting") for status in found):
                    return
            pairs = zip(found, files, strict=True)
            text = show([status | file if status["state"] == "running" else status for status, file in pairs])
            if console.is_terminal:
                live.update(text, refresh=True)
            elif text != shown:
                print(shown := text, flush=True)
            time.sleep(1)
