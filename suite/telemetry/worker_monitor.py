"""A worker's measurements of itself."""

import contextlib
import logging
import os
import queue
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import msgspec
import torch

from suite.common import phases
from suite.rpc.messages import Forward, Generate, Message, Profile, phase_of
from suite.rpc.usage import Sample, Usage, Work
from suite.telemetry.monitor import Monitor
from suite.telemetry.profiler import Profiler

if TYPE_CHECKING:
    from suite.config.config import Config
    from suite.device.device import Device

log = logging.getLogger(__name__)

_SAMPLES_HELD = 5  # until a command ends; with hundreds of workers, fewer messages spare the controller


class WorkerMonitor:
    def __init__(self, pool: str, rank: int, send: Callable[[Usage], None]) -> None:
        """Any thread may call `send`."""
        self._pool, self._rank, self._send = pool, rank, send
        self._device: Device | None = None
        self._device_name: str | None = None
        self._profiler: Profiler | None = None
        self._samples: queue.SimpleQueue[Sample] = queue.SimpleQueue()
        self._marks: list[Any] = []  # where a training pass began, and where this rank's own share of it ended
        self._outside_torch = 0  # bytes, in the latest sample that could tell
        self._work = Work("start", [])
        self._watch = phases.Stopwatch("wait", self._lap)
        self._watch.attach()

    def start(self, config: "Config", device: "Device") -> None:
        """Called once the worker has its device."""
        self._config, self._device, uuid = config, device, None
        with _harmless():
            self._device_name, uuid = device.identity()
        first_here = int(os.environ.get("SLURM_LOCALID", self._rank)) == 0

        def reserved() -> int:
            return torch.cuda.memory_reserved(device.handle) - device.unmapped

        seconds = config.tracking.telemetry_seconds
        self.monitor = Monitor(seconds, self._watch, uuid, first_here, self._hold, reserved)
        phases.on_own_work_done(self._mark)

    @contextlib.contextmanager
    def measuring(self, command: Message) -> Iterator[None]:
        """Around each command. The reply is sent after it, so what is sent here arrives first."""
        name = "profile" if isinstance(command, Profile) else phase_of(command)
        self._work, self._marks = Work(name, []), []
        label = self._profiler.label(name) if self._profiler and name != "profile" else contextlib.nullcontext()
        with phases.phase(name), label:
            if isinstance(command, Profile):
                self._profile(command)
            elif isinstance(command, Forward) and command.step:
                self._mark()
            yield
        self._work.counts = phases.take_counts()
        if self._outside_torch:
            self._work.memory["outside_torch"] = self._outside_torch
        with _harmless():
            self._describe(command, self._work)
        self._report(self._work)

    def _lap(self, name: str, start: float, end: float) -> None:
        peak = self._device.take_peak_memory() if self._device else 0
        if name != "wait":
            self._work.spans.append((name, start, end))
            if peak:
                self._work.memory[name] = max(peak, self._work.memory.get(name, 0))

    def _mark(self) -> None:
        if self._device:
            self._marks.append(self._device.mark())

    def _describe(self, command: Message, work: Work) -> None:
        work.own_seconds = sum(end - start for name, start, end in work.spans if name == work.phase)
        if isinstance(command, Generate):
            work.amount = sum(len(request.seeds) for request in command.requests)
        elif isinstance(command, Forward):
            groups = [group for share in command.microbatches for group in share.groups]
            work.amount = sum(len(group.prefix) + sum(len(each.tokens) for each in group.branches) for group in groups)
            if self._device and len(self._marks) > 1:
                work.own_seconds = self._device.seconds_between(self._marks[0], self._marks[-1])

    def _profile(self, command: Profile) -> None:
        running, self._profiler = self._profiler, None
        with _harmless():
            if running:
                name = f"step-{command.step}-{self._pool}-{self._rank}.json.gz"
                running.save(self._config.run.output_dir / "profiles" / name)
            if command.begin:
                self._profiler = Profiler(gpu=self._device_name is not None)

    def _hold(self, sample: Sample) -> None:
        self._samples.put(sample)
        if sample.outside_torch_gib:
            self._outside_torch = round(sample.outside_torch_gib * 2**30)
        if sample.problem or self._samples.qsize() >= _SAMPLES_HELD:
            self._report(None)

    def _report(self, work: Work | None) -> None:
        samples = []
        with contextlib.suppress(queue.Empty):
            while True:
                samples.append(self._samples.get_nowait())
        usage = Usage(time.perf_counter(), self._device_name, work, samples)
        with _harmless(), contextlib.suppress(OSError):  # the controller is gone, which ends the worker elsewhere
            # A record that the controller could not decode would cut this worker off.
            self._send(msgspec.convert(msgspec.to_builtins(usage), Usage))


@contextlib.contextmanager
def _harmless() -> Iterator[None]:
    try:
        yield
    except Exception:
        log.exception("a measurement failed; the work goes on")
