"""The run folder: making it, keeping a second run out of it, and the files that describe the run."""

import contextlib
import importlib.metadata
import json
import os
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from suite.config.config import Config
from suite.errors import ConfigError
from suite.telemetry.journal import write_json

FORMAT_VERSION = 1
_STATUS = "status.json"
_PACKAGES = ("hetsuite", "torch", "megatron-core", "transformers", "submitit")
_HEARTBEAT_SECONDS = 10
_SILENCE_SECONDS = 120  # after which a run on another machine counts as dead


def make_folder(config: Config) -> Path:
    """Return the run's log folder."""
    logs = config.run.output_dir / "logs"
    if "format_version" not in _read(logs.parent / "args.json"):
        for name in ("args.json", "logging.jsonl", "completions.jsonl"):
            if (logs.parent / name).exists():
                problem = f"`output_dir: {logs.parent}` holds {name}, which hetsuite did not write and would replace"
                raise ConfigError(f"{config.name}: {problem}. Choose another folder.")
    try:
        logs.mkdir(parents=True, exist_ok=True)
        (logs / "controller.log").touch()
    except OSError as error:
        problem = f"cannot write to `output_dir: {logs.parent}` ({error.strerror})"
        raise ConfigError(f"{config.name}: {problem}. Choose another.") from None
    return logs


def read_status(config: Config) -> dict[str, Any]:
    return _read(config.run.output_dir / _STATUS)


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def check_free(config: Config, job_id: str | None = None) -> None:
    """Shared file systems may lack locks, so a run elsewhere counts as alive while it touches its status file."""
    status = read_status(config)
    if status.get("state") != "running":
        return
    if status.get("host") == socket.gethostname():
        alive = _process_start(status.get("pid", -1)) == status.get("process_start")
    else:
        requeued = job_id is not None and status.get("job_id") == job_id
        alive = not requeued and time.time() - (config.run.output_dir / _STATUS).stat().st_mtime < _SILENCE_SECONDS
    if alive:
        owner = f"job {status['job_id']}" if status.get("job_id") else f"process {status.get('pid')}"
        raise ConfigError(
            f"{config.name}: {config.run.output_dir} is in use by {owner} on {status.get('host')}. Stop that run or "
            f"choose another `output_dir`; if it was killed, the folder is free after {_SILENCE_SECONDS} s."
        )


@contextlib.contextmanager
def occupy(config: Config, job_id: str | None) -> Iterator[None]:
    """Hold the folder for the block, and record how that ended."""
    make_folder(config)
    check_free(config, job_id)
    path, ended = config.run.output_dir / _STATUS, threading.Event()
    owner = {
        "job_id": job_id,
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "process_start": _process_start(os.getpid()),
    }

    def beat() -> None:
        while not ended.wait(_HEARTBEAT_SECONDS):
            with contextlib.suppress(OSError):
                os.utime(path)

    before = read_status(config)
    write_json(path, {"state": "running"} | owner)
    threading.Thread(target=beat, daemon=True).start()
    state = "interrupted"
    try:
        yield
        state = "completed"
    except Exception as error:
        state = "refused" if isinstance(error, ConfigError) else "failed"
        raise
    finally:
        ended.set()
        with contextlib.suppress(OSError):  # a full disk must not hide the error that it caused
            # A refusal changes nothing in the folder. Only a job records it, for `submit --wait` to read.
            write_json(path, before if state == "refused" and before and not job_id else {"state": state} | owner)


def write_arguments(config: Config, dtype: str) -> None:
    versions = {}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # run from a checkout
            versions[package] = importlib.metadata.version(package)
    values = config.resolved() | {"torch_dtype": dtype, "versions": versions, "format_version": FORMAT_VERSION}
    write_json(config.run.output_dir / "args.json", values)


def _process_start(pid: int) -> int | None:
    """In seconds after boot. With the pid, it tells a process from a later one that got the same number."""
    try:
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else round(process.create_time() - psutil.boot_time())
    except (psutil.Error, ValueError):
        return None
