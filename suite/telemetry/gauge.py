"""A worker's measurements of itself."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from suite.runtime.messages import phase_of
from suite.telemetry.usage import Usage

if TYPE_CHECKING:
    from suite.config.config import Config
    from suite.runtime.device import Device
    from suite.runtime.messages import Message


class Gauge:
    def __init__(self, pool: str, rank: int, send: Callable[[Usage], None]) -> None:
        """Any thread may call `send`."""
        self._send = send
        self._device: Device | None = None

    def start(self, config: "Config", device: "Device") -> None:
        """Called once the worker has its device."""
        self._device = device

    @contextlib.contextmanager
    def measuring(self, command: "Message") -> Iterator[None]:
        """Around each command. The reply is sent after it, so what is sent here arrives first."""
        yield
        if self._device and (peak := self._device.take_peak_memory()):
            self._send(Usage({phase_of(command): peak}))
