"""Reporting to wandb and TensorBoard, through a process of their own, so that neither can hold up or fail a run."""

import contextlib
import os
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import psutil

from suite.common.json_log import LogRow, redacted
from suite.common.metrics import Mean, numbers
from suite.config.config import Config
from suite.rpc.usage import Sample
from suite.telemetry.tracker_process import FINISH_SECONDS, SETUP, TrackerConfig, WandbRun
from suite.telemetry.usage_record import Shown

_HURRIED_SECONDS = 2
_TABLE_SECONDS = 600
_MOST_QUEUED = 20_000


def add_sample(means: dict[str, Mean], roles: str, sample: LogRow) -> None:
    """Amounts are summed over the ranks and the time, and levels averaged."""
    for name, value in sample.items():
        number = bool(value) if isinstance(value, list) else value
        if name in Sample.__struct_fields__ and name != "clock" and isinstance(number, int | float):
            key = f"{roles}/{'throttled_share' if isinstance(value, list) else name}"
            total, size = means.get(key, (0, 0))
            means[key] = Mean(total + number, 1 if name.startswith(("energy", "ecc")) else size + 1)


def table_of(shown: list[Shown]) -> list[list[Any]]:
    return [[each.step, each.prompt, *end, each.images] for each in shown for end in each.completions]


class Trackers:
    def __init__(self, config: Config, run_id: str, job_id: str | None, say: Callable[[str], None]) -> None:
        self._config, self._run_id, self._job_id, self._say = config, run_id, job_id, say
        self._wanted: list[str] = [name for name in ("wandb", "tensorboard") if name in config.tracking.report_to]
        self._process: subprocess.Popen[bytes] | None = None
        self._outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._samples: dict[str, Mean] = {}  # since the last step logged
        self._table_time = -float("inf")
        self._killed = False

    def begin(self, done: int) -> None:
        if self._wanted and not self._process:
            self._start()
        self._send("begin", done)

    def sample(self, roles: str, sample: Sample) -> None:
        if self._process:
            add_sample(self._samples, roles, msgspec.to_builtins(sample))

    def log(self, row: LogRow, shown: list[Shown]) -> None:
        if "step_time" in row:
            row = row | numbers(dict(self._samples))
            self._samples.clear()
        self._send("log", row)
        if shown and time.monotonic() - self._table_time > _TABLE_SECONDS:
            self._table(shown)

    def finish(self, shown: list[Shown], failed: bool) -> None:
        if shown:
            self._table(shown)
        self._send("finish", failed)
        self._outbox.put(b"")

    def wait(self, hurried: bool) -> None:
        """What it has not stored by then is sent again from logging.jsonl when the run resumes."""
        if not self._process:
            return
        try:
            self._process.wait(_HURRIED_SECONDS if hurried else FINISH_SECONDS + 5)
        except subprocess.TimeoutExpired:
            if not hurried:
                self._say("Warning: tracking did not finish in time, so it may lack rows. logging.jsonl has them all.")
        finally:
            if self._process.poll() is None:
                self._killed = True
                with contextlib.suppress(psutil.Error):
                    for child in psutil.Process(self._process.pid).children(recursive=True):
                        child.kill()
                self._process.kill()
                self._process.wait()
        self._listener.join(1)

    def _table(self, shown: list[Shown]) -> None:
        self._table_time = time.monotonic()
        self._send("table", table_of(shown))

    def _send(self, verb: str, value: Any) -> None:
        if self._process and (self._outbox.qsize() < _MOST_QUEUED or verb != "log"):
            self._outbox.put(msgspec.json.encode([verb, value]) + b"\n")

    def _start(self) -> None:
        folder = self._config.run.output_dir
        values = redacted(self._config.resolved()) | {"slurm_job_id": self._job_id}
        setup = TrackerConfig(str(folder), self._wanted, WandbRun.of(values, self._run_id), values)
        search = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))
        with (folder / "logs" / "trackers.log").open("ab") as log:
            self._process = process = subprocess.Popen(
                [sys.executable, "-P", "-m", "suite.telemetry.tracker_process"],
                env=os.environ | {SETUP: msgspec.json.encode(setup).decode(), "PYTHONPATH": search},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,  # Ctrl-C is for the controller, which then ends it in order
            )
        threading.Thread(target=self._feed, args=(process,), daemon=True).start()
        self._listener = threading.Thread(target=self._listen, args=(process,), daemon=True)
        self._listener.start()

    def _feed(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdin
        with contextlib.suppress(OSError), process.stdin:
            while line := self._outbox.get():
                process.stdin.write(line)
                process.stdin.flush()

    def _listen(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdout
        with process.stdout:
            for line in process.stdout:
                self._say(line.decode(errors="replace").rstrip())
        if process.wait() and not self._killed:
            self._say("Warning: tracking has stopped, which does not affect training. See logs/trackers.log.")
