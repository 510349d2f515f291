"""What a run is doing, from its folder and from squeue."""

import shlex
import time
from datetime import timedelta
from pathlib import Path

from launchers.slurm.job_state import job_state
from launchers.submit.run_lock import ACTIVE, Status, current_job, is_alive
from suite.checkpoint.run_folder import read_status
from suite.common.errors import ConfigError
from suite.telemetry.display import printable

_WORKERS_SHOWN = 16


def open_status(run: Path) -> Status:
    if "state" not in (status := read_status(run)):
        raise ConfigError(f"{run} has no status.json, so it is not a run's folder. Give the config's `output_dir`.")
    return status


def status_of(run: Path) -> Status:
    """status.json, corrected where the run has ended or been requeued without a last word."""
    from suite.checkpoint.checkpoints import Checkpoints

    status, last = open_status(run), Checkpoints(run).latest()
    job_id, alive = current_job(status), is_alive(run, status)
    found = {"step": last.progress.step if last else 0, "workers": []} | status
    found |= {"job_id": job_id, "checkpoint": str(last.path) if last else None}
    if job_id and (job := job_state(job_id)):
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
    workers = status["workers"]
    lines += [
        f"  {'+'.join(w['roles'])} rank {w['rank']}: {w['host']}, pid {w['pid']}" for w in workers[:_WORKERS_SHOWN]
    ]
    if len(workers) > _WORKERS_SHOWN:
        lines.append(f"  and {len(workers) - _WORKERS_SHOWN} more, which --json lists")
    lines += [status[key] for key in ("message", "advice") if status.get(key)]
    return printable("\n".join(lines))


def watch(run: Path) -> None:
    """Until the run ends: one line that changes on a terminal, a line per change elsewhere."""
    from rich.console import Console
    from rich.live import Live

    console, shown = Console(markup=False, highlight=False, emoji=False), ""
    with Live(console=console, auto_refresh=False, transient=True) as live:
        while (status := status_of(run))["state"] in ACTIVE:
            for _ in range(15 if status["job_id"] else 1):  # spare a shared slurmctld
                line = headline(status | (read_status(run) if status["state"] == "running" else {}))
                if console.is_terminal:
                    live.update(line, refresh=True)
                elif line != shown:
                    print(shown := line, flush=True)
                time.sleep(1)
    print(describe(status))
