"""The controller's record of a run, over all its restarts. No fault in it stops training."""

import contextlib
import hashlib
import json
import logging
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Self

import msgspec

from suite.common import phases
from suite.common.errors import Stopped
from suite.common.json_log import LogRow, put_aside, replace_text
from suite.common.secrets import redact
from suite.config.config import Config
from suite.config.experiment import experiment
from suite.models.architecture import Architecture
from suite.rpc.messages import Hello
from suite.rpc.usage import Sample, Usage
from suite.telemetry import completions, device_log, report
from suite.telemetry.accounting import UsageAccounting
from suite.telemetry.device_log import DeviceLog
from suite.telemetry.display import printable
from suite.telemetry.monitor import Monitor
from suite.telemetry.trackers import Trackers
from suite.telemetry.usage_record import CONTROLLER, FILE, State, UsageRecord, read_usage

log = logging.getLogger(__name__)

_WRITE_SECONDS = 30
_HURRIED_SECONDS = 5  # that a stopped job waits for its charts
_LONGEST_EVENT = 2000  # characters


class Recorder:
    """It changes no file before `begin`, since the run may still be refused."""

    def __init__(self, config: Config, job_id: str | None, say: Callable[[str], None]) -> None:
        self._config, self._job_id, self._say = config, job_id, say
        self._folder = config.run.output_dir
        self._started = time.perf_counter()
        self._lock, self._writing = threading.RLock(), threading.Lock()
        self._accounting: UsageAccounting | None = None
        self._early: list[tuple[Hello, Usage, float]] = []  # what came before accounting began
        self._warnings: set[str] = set()
        self._ended = threading.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._ended.set()
        if not self._accounting:
            return
        hurried = isinstance(error, Stopped | KeyboardInterrupt)
        state: State = "stopped" if hurried else "failed" if error else "completed"
        with self._harmless("closing the record"), self._lock:
            self._monitor.stop()
            self._watch.switch(CONTROLLER)
            self._watch.detach()
            self._track_saving(self._accounting)
            self._accounting.end_window(None)
            self._accounting.record.state = state
            if state == "failed" or isinstance(error, KeyboardInterrupt):
                self._accounting.event("failure" if state == "failed" else "stop", _brief(str(error) or repr(error)))
        self._write()
        with self._harmless("tracking"):
            self._trackers.finish(self._accounting.record.shown, failed=state == "failed")
        try:
            self._report(charts=False)  # so that there is a page, whatever becomes of the drawing
            # On a shared file system, importing matplotlib can take longer than a preempted job has.
            drawing = threading.Thread(target=self._report, kwargs={"pictures": not hurried}, daemon=True)
            drawing.start()
            drawing.join(_HURRIED_SECONDS if hurried else None)
        finally:
            with self._harmless("tracking"):
                self._trackers.wait(hurried)

    def begin(self, model: Architecture, dtype: str, done: int, total: int) -> None:
        """At the start and after each restart, before the models load. Steps after `done` will be taken again."""
        with self._harmless("opening the record"), self._lock:
            if accounting := self._accounting:
                self._watch.phase = "start"  # since the fault
                self._watch.switch("start")
                accounting.end_window(None)
            else:
                accounting = self._open(dtype, done)
                self._check_profiling(total)
            record, config = accounting.record, self._config
            if record.written:
                lost = f"Steps {done + 1} to {record.step} are" if record.step > done + 1 else f"Step {done + 1} is"
                again = f" {lost} taken again." if record.step > done else ""
                job = f" in job {self._job_id}" if self._job_id else ""
                accounting.event("resume", f"Going on from step {done}{job}.{again}")
            name = config.model.model.rstrip("/").rpartition("/")[2]
            record.title = f"{config.algorithm.recipe} on {printable(name)}, {_count(model.parameters)}, {dtype}"
            record.step, record.steps_in_all, record.state = done, total, "running"
            self._trackers.begin(done)
        self._write()

    def receive(self, worker: Hello, usage: Usage) -> None:
        """Called by the threads that hear the workers."""
        arrived = time.perf_counter()
        with self._harmless("reading a worker's measurements"), self._lock:
            if self._accounting:
                self._enter(self._accounting, worker, usage, arrived)
            elif usage.work or any(sample.problem for sample in usage.samples):
                self._early.append((worker, usage, arrived))

    @contextlib.contextmanager
    def step(self, row: LogRow) -> Iterator[None]:
        """Around each step, which fills in `row`. It adds `step_time` and the other measurements."""
        with self._harmless("measuring a step"), self._lock:
            if self._accounting:
                phases.take_counts()
                self._watch.switch(CONTROLLER)
                self._track_saving(self._accounting)
                self._accounting.begin_step()
        started = time.perf_counter()
        yield
        with self._lock:
            row["step_time"] = time.perf_counter() - started
            with self._harmless("measuring a step"):
                if self._accounting:
                    self._watch.switch(CONTROLLER)
                    row |= self._accounting.end_step(row, phases.take_counts())

    def log(self, row: LogRow) -> None:
        """Each row of logging.jsonl, for training or validation."""
        with self._harmless("tracking"), self._lock:
            if self._accounting:
                if "eval_time" in row:
                    self._watch.switch(self._watch.phase)
                    self._accounting.validated(row["eval_time"])
                self._trackers.log(row, self._accounting.record.shown)

    def samples(self, step: int, rows: list[LogRow]) -> None:
        """Each step's `prompt`, `completion` and `reward`."""
        with self._harmless("choosing completions to show"), self._lock:
            if self._accounting and rows:
                completions.keep(self._accounting.record.shown, step, self._accounting.record.steps_in_all, rows)

    def resize(self, pool: str, gpus: int) -> None:
        with self._harmless("counting the GPUs that have joined"), self._lock:
            if self._accounting and (gpus or pool in self._accounting.record.pools):
                self._accounting.resize(pool, gpus)

    def event(self, kind: str, text: str) -> None:
        """Such as a restart or a requeue."""
        with self._harmless("recording an event"), self._lock:
            if self._accounting:
                self._accounting.event(kind, _brief(text))
        self._write()

    def _report(self, pictures: bool = True, charts: bool = True) -> None:
        with self._harmless("writing the report"):
            report.write_report(self._folder, pictures=pictures, charts=charts)

    def _open(self, dtype: str, done: int) -> UsageAccounting:
        record = self._stored_or_new(done)
        accounting = UsageAccounting(record, self._config, dtype, self._started)
        if record.written and record.state == "running":
            accounting.event("kill", f"The run was killed. Up to {_WRITE_SECONDS} s before that are not counted.")
        if self._job_id and self._job_id not in record.job_ids:
            record.job_ids = [*record.job_ids[-49:], self._job_id]
        self._device_log = DeviceLog(self._folder, record)
        self._trackers = Trackers(self._config, record.run_id, self._job_id, self._warn)
        self._watch = phases.Stopwatch("start", accounting.lap)
        self._watch.attach()
        self._monitor = Monitor(self._config.tracking.telemetry_seconds, self._watch, None, True, self._own_sample)
        self._accounting = accounting
        threading.Thread(target=self._keep_writing, name="recorder", daemon=True).start()
        while self._early:
            self._enter(accounting, *self._early.pop(0))
        return accounting

    def _stored_or_new(self, done: int) -> UsageRecord:
        """The stored one, if this is the same experiment going on: also when it was killed before its first save."""
        settings = experiment(self._config) | {"dataset": self._config.resolved().get("dataset")}
        identity = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]
        with self._harmless("reading the earlier record"):
            stored = read_usage(self._folder)
            if stored and (done or (stored.experiment == identity and stored.state != "completed")):
                return stored
        with self._harmless("putting the earlier record aside"):
            for name in (FILE, device_log.FILE, "tensorboard"):
                put_aside(self._folder / name)
        return UsageRecord(run_id=secrets.token_hex(6), experiment=identity)

    def _check_profiling(self, total: int) -> None:
        settings, most = self._config.tracking, max(pool.gpus for pool in self._config.pools)
        if late := [step for step in settings.profile_steps if step > total]:
            self._warn(f"Note: `profile_steps` names step {late[0]}, but the run has {total} steps.")
        if settings.profile_steps and (absent := [rank for rank in settings.profile_ranks if rank >= most]):
            self._warn(f"Note: `profile_ranks` names rank {absent[0]}, but the highest rank is {most - 1}.")

    def _enter(self, accounting: UsageAccounting, worker: Hello, usage: Usage, arrived: float) -> None:
        roles, offset = accounting.receive(worker, usage, arrived)
        for sample in usage.samples:
            elapsed = sample.clock + offset
            self._device_log.add(sample, roles, worker.rank, worker.node, elapsed, accounting.now() - elapsed)
            self._trackers.sample(roles, sample)
            if sample.problem and sample.problem not in self._warnings:
                text = f"{roles} rank {worker.rank} on {worker.node}: {sample.problem}, so it is not sampled."
                self._warn(f"Warning: {text}", kind=sample.problem)
                accounting.event("gpu", _brief(text))

    def _track_saving(self, accounting: UsageAccounting) -> None:
        """A step is logged before it is saved."""
        if seconds := accounting.seconds_in("save"):
            self._trackers.log({"step": accounting.record.step, "save_time": seconds}, [])

    def _own_sample(self, sample: Sample) -> None:
        with self._harmless("sampling the controller"), self._lock:
            if self._accounting:
                self._device_log.add(sample, CONTROLLER, 0, socket.gethostname(), self._accounting.now(), 0)
                self._trackers.sample(CONTROLLER, sample)

    def _keep_writing(self) -> None:
        while not self._ended.wait(_WRITE_SECONDS):
            self._write()

    def _write(self) -> None:
        """The workers' threads and the steps do not wait for the disk."""
        if not self._accounting:
            return
        with self._writing:
            with self._harmless(f"writing {device_log.FILE}"):
                self._device_log.write()
            with self._harmless(f"writing {FILE}"):
                with self._lock:
                    self._accounting.advance()
                    self._accounting.record.written = time.time()
                    data = msgspec.json.encode(self._accounting.record)
                replace_text(self._folder / FILE, [data.decode(), "\n"])

    @contextlib.contextmanager
    def _harmless(self, doing: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            log.debug("%s failed", doing, exc_info=True)
            self._warn(f"Warning: {doing} failed, which does not affect training ({error!r}).", kind=doing)

    def _warn(self, text: str, kind: str | None = None) -> None:
        """Once for each kind."""
        if (kind or text) not in self._warnings:
            self._warnings.add(kind or text)
            with contextlib.suppress(OSError):
                self._say(text)


def _brief(text: str) -> str:
    text, half = redact(text), _LONGEST_EVENT // 2
    return printable(text if len(text) <= _LONGEST_EVENT else f"{text[:half]}\n...\n{text[-half:]}")


def _count(parameters: int) -> str:
    size, unit = next(each for each in ((1e9, "B"), (1e6, "M"), (1e3, "K"), (1, "")) if parameters >= each[0])
    return f"{parameters / size:.3g}{unit} parameters"
