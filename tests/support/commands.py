"""The installed command, run as a user runs it."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

HETSUITE = str(Path(sys.executable).with_name("hetsuite"))
AS_USER = "HETSUITE_TEST_AS_USER"  # a command that runs another as the user of a test cluster, while there is one


def _as_user():
    return [os.environ[AS_USER]] if AS_USER in os.environ else []


def hetsuite(*arguments, cwd=None, before=(), env=None):
    command = [*_as_user(), *before, HETSUITE, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=550)


def start(*arguments, before=(), stdin=None):
    command = [*_as_user(), *before, HETSUITE, *map(str, arguments)]
    return subprocess.Popen(
        command, stdin=stdin, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True
    )


def until(condition, seconds=400, pause=0.1):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(pause)
    return result


def has_stepped(run):
    return (run / "logging.jsonl").exists() and "loss" in (run / "logging.jsonl").read_text()


def workers_of(run):
    """The live processes that were given a ticket to this run folder: workers by (pool, rank), and sruns."""
    found = {}
    for process in psutil.process_iter():
        try:
            environment = process.environ()
            ticket = json.loads(environment.get("HETSUITE_WORKER", "{}"))
            if ticket.get("logs") == str(run / "logs"):
                rank = "srun" if process.name() == "srun" else _rank(ticket, environment)
                found[ticket["pool"], rank] = process
        except psutil.Error:
            continue
    return found


def _rank(ticket, environment):
    return ticket["first_rank"] + int(environment["SLURM_PROCID"]) if ticket["rank"] is None else ticket["rank"]


def alive(processes):
    def running(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(running, processes))
