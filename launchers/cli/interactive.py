"""Shells: in a new allocation of a run's shape, and on the node of a running worker."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from launchers.cli.status import status_of
from launchers.slurm import cluster
from launchers.slurm.checks import check_request
from launchers.slurm.job import components, inherited_keys, options
from launchers.start.srun import step_options
from launchers.submit.run import handling
from suite.common.errors import ConfigError
from suite.config.config import Config
from suite.config.site import SITE_VARIABLE, find_site


def shell(config: Config, command: list[str], site: str | None = None) -> int:
    """Hold an allocation while a shell, or `command`, runs. Return its exit status."""
    if not shutil.which("salloc"):
        raise ConfigError("salloc is not installed here. Use a login node; `hetsuite run` needs no allocation.")
    job = components(config, ask_cluster=True)
    check_request(config, job)
    first, *others = (options(config, request) for request in job)
    environment = _outside_any_job() | {SITE_VARIABLE: str(find_site(site) or "none")}
    for key in inherited_keys(config):  # so that it asks for what `submit` would
        if f"SBATCH_{key}" in environment:
            environment.setdefault(f"SALLOC_{key}", environment[f"SBATCH_{key}"])
    program = command or [_login_shell()]
    if config.pools[0].slurm.shell_on_node:
        from suite.controller.inputs import read_inputs

        read_inputs(config)  # the node may have no internet
        if config.pools[0].slurm.offline:
            environment["HF_HUB_OFFLINE"] = "1"
        step = ["--nodes=1", "--ntasks=1", f"--cpus-per-task={job[0].cpus_per_node}", "--overlap"]
        if others:
            step.append("--het-group=0")
        program = ["srun", *step, "--cpu-bind=none", "--export=ALL", *_terminal(), *program]
    if not command:
        print(f"In this shell: hetsuite run {config.name}. Leaving it frees the allocation.", file=sys.stderr)
    return _foreground(["salloc", *first, *(word for other in others for word in (":", *other)), *program], environment)


def attach(run: Path, role: str, rank: int, command: list[str]) -> int:
    """Run a shell, or `command`, beside a worker. Return its exit status."""
    if not (status := status_of(run))["workers"]:
        raise ConfigError(f"{run} has no workers now. It is {status['state']}; `hetsuite status` says more.")
    worker = _worker(run, status["workers"], role, rank)
    print(f"{role} rank {rank} is process {worker['pid']} ($HETSUITE_PID) on {worker['host']}.", file=sys.stderr)
    program = command or [_login_shell()]
    variables = {"HETSUITE_PID": str(worker["pid"])}
    if not (job_id := status.get("job_id")):
        if status.get("host") != socket.gethostname():
            raise ConfigError(f"{run} runs on {status.get('host')}, outside Slurm. Give the command there.")
        return _foreground(program, os.environ | variables)
    held = cluster.job_components(job_id)
    for index, node in ((index, node) for index, nodes in enumerate(held) for node in nodes):
        if node.name == worker["host"]:
            step = [*step_options(job_id, [node], index if len(held) > 1 else None), "--ntasks=1", *_terminal()]
            return _foreground(["srun", "--job-name=attach", *step, *program], _outside_any_job() | variables)
    raise ConfigError(f"job {job_id} no longer holds {worker['host']}. Try again once its workers have started.")


def _worker(run: Path, workers: list[dict[str, Any]], role: str, rank: int) -> dict[str, Any]:
    ranks = {worker["rank"]: worker for worker in workers if role in worker["roles"]}
    if not ranks:
        roles = dict.fromkeys(name for worker in workers for name in worker["roles"])
        raise ConfigError(f"{run} has no {role} role. Give --role one of {', '.join(roles)}.")
    if rank not in ranks:
        raise ConfigError(f"the {role} role of {run} has no rank {rank}. Give --rank from 0 to {max(ranks)}.")
    return ranks[rank]


def _outside_any_job() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not cluster.describes_a_job(name)}


def _login_shell() -> str:
    return os.environ.get("SHELL") or "/bin/sh"


def _terminal() -> list[str]:
    return ["--pty"] if os.isatty(0) and os.isatty(1) else []


def _foreground(command: list[str], environment: Mapping[str, str]) -> int:
    """Ctrl-C reaches the command from the terminal, and is its to handle. SIGTERM is passed on as a hang-up."""
    with (
        subprocess.Popen(command, env=environment) as process,
        handling([signal.SIGINT], lambda _: None),
        handling([signal.SIGTERM], lambda _: process.send_signal(signal.SIGHUP)),
    ):
        status = process.wait()
    return status if status >= 0 else 128 - status
