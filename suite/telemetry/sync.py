"""`hetsuite sync`: uploading a run to wandb.

It sends the run's own log, which has each step once. wandb's offline files repeat the steps that were taken again, and
a kill leaves them cut, where wandb's own upload stops.
"""

import collections
import os
from collections.abc import Iterator
from pathlib import Path

from suite.common.errors import ConfigError, RunError
from suite.common.json_log import JsonlLog, LogRow
from suite.common.metrics import Mean, numbers
from suite.telemetry import device_log
from suite.telemetry.tracker_process import TrackerConfig, Wandb, WandbRun, only_numbers, read_position
from suite.telemetry.trackers import add_sample, table_of
from suite.telemetry.usage_record import FILE, read_usage

_CONNECT_SECONDS = 90


def sync(folder: Path, arguments: LogRow) -> str:
    """Send the rows that the server lacks, and say what was done. `arguments` is args.json."""
    try:
        record = read_usage(folder)
    except ValueError as error:
        raise ConfigError(f"{folder}: {error}.") from None
    if not record or not arguments:
        raise ConfigError(f"{folder} has no {FILE}. Give the `output_dir` of a run that has begun.")
    position = read_position(folder)
    run = (position and position.run) or WandbRun.of(arguments, position.run_id if position else record.run_id)
    values = arguments | {"slurm_job_id": record.job_ids[-1] if record.job_ids else None}
    os.environ["WANDB_MODE"] = "online"
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    seconds = float(os.environ.get("WANDB_INIT_TIMEOUT", _CONNECT_SECONDS))
    try:
        client = Wandb(TrackerConfig(str(folder), ["wandb"], run, values), seconds)
        rows = [row for row in _rows(folder) if not client.has(row)]
        for row in rows:
            client.log(only_numbers(row), 0)
        if rows and record.shown:
            client.table(table_of(record.shown), 0)
        client.finish(failed=record.state == "failed")
    except Exception as error:  # wandb's own errors, and those of its HTTP client
        fix = "Try again on a machine with internet, after `wandb login`"
        raise RunError(f"cannot upload {folder} to wandb: {str(error).rstrip('.') or repr(error)}. {fix}.") from None
    return f"Sent {len(rows)} new rows to {client.url}"


def _rows(folder: Path) -> Iterator[LogRow]:
    """Those of logging.jsonl, each step's with the hardware samples that were taken since the one before."""
    samples = collections.deque(sorted(JsonlLog(folder / device_log.FILE), key=lambda sample: sample["step"]))
    for row in JsonlLog(folder / "logging.jsonl"):
        means: dict[str, Mean] = {}
        while "step_time" in row and samples and samples[0]["step"] < row["step"]:
            sample = samples.popleft()
            add_sample(means, sample["role"], sample)
        yield row | numbers(dict(means))
