"""Sampling a process, its GPU and its machine in the background."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import psutil

from suite.common.phases import Stopwatch
from suite.rpc.usage import Sample

if TYPE_CHECKING:
    from suite.telemetry.nvml import Gpu

log = logging.getLogger(__name__)


class Monitor:
    """Only its own thread calls NVML, so a driver that hangs holds up nothing else."""

    def __init__(
        self,
        seconds: float,
        watch: Stopwatch,
        uuid: str | None,
        machine: bool,
        deliver: Callable[[Sample], None],
        reserved_bytes: Callable[[], int] = lambda: 0,
    ) -> None:
        """With `machine`, it also reads the whole machine. It takes no samples if `seconds` is 0.

        `reserved_bytes` tells what torch's allocator holds of the GPU.
        """
        self._seconds, self._watch, self._deliver = seconds, watch, deliver
        self._uuid, self._machine, self._reserved_bytes = uuid, machine, reserved_bytes
        self._gpu: Gpu | None = None
        self._stopped = threading.Event()
        if seconds:
            threading.Thread(target=self._run, name="monitor", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _run(self) -> None:
        process = psutil.Process()
        _read_host(process, self._machine)  # psutil measures the CPU from one call to the next
        while not self._stopped.wait(self._seconds):
            clock, phase = time.perf_counter(), self._watch.phase
            values = self._read_gpu() | _read_host(process, self._machine)
            values |= {name: round(value, 3) for name, value in values.items() if isinstance(value, float)}
            self._deliver(Sample(clock, phase, **values))

    def _read_gpu(self) -> dict[str, Any]:
        if not self._uuid:
            return {}
        try:
            from suite.telemetry import nvml

            self._gpu = self._gpu or nvml.Gpu(self._uuid)
            reserved = self._reserved_bytes()
            values = self._gpu.read()
            outside = values.get("memory_gib", 0) - reserved / 2**30
            if outside > 0 and reserved == self._reserved_bytes():  # torch may allocate during the reading
                values["outside_torch_gib"] = outside
            return values
        except Exception as error:
            log.warning("%s, so it is not sampled", error)
            self._uuid = None
            return {"problem": str(error)}


def _read_host(process: psutil.Process, machine: bool) -> dict[str, Any]:
    values = {}
    with contextlib.suppress(OSError, psutil.Error):
        values["process_memory_gib"] = process.memory_info().rss / 2**30
        if machine:
            memory = psutil.virtual_memory()
            values["host_memory_gib"] = (memory.total - memory.available) / 2**30
            values["host_cpu"] = psutil.cpu_percent() / 100
    return values
