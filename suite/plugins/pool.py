"""Several processes with the same code loaded, for the callers on an event loop."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from suite.plugins.process import PluginProcess

_CALLS_PER_PROCESS = 16  # that mostly wait, before a further process is started


class PluginPool:
    def __init__(self, name: str, load: partial[Any], size: int, timeout: float, retires: bool = False) -> None:
        self._processes = [PluginProcess(name, load, timeout, retires) for _ in range(size)]
        self._idle = asyncio.LifoQueue[PluginProcess]()  # so that no more start than are needed
        self._tenants = dict.fromkeys(self._processes, 0)
        for process in self._processes:
            self._idle.put_nowait(process)

    async def call_alone(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """In a process that runs nothing else meanwhile. Use a pool for such calls, or for `enter`, but not both."""
        process = await self._idle.get()
        try:
            return await call_in(process, function, *arguments)
        finally:
            self._idle.put_nowait(process)

    def enter(self, mostly_waits: bool) -> PluginProcess:
        """A process to share with others, until `leave`: the emptiest, or for async code the first that is not full."""
        crowd = _CALLS_PER_PROCESS if mostly_waits else 1
        process = min(self._processes, key=lambda each: self._tenants[each] // crowd)
        self._tenants[process] += 1
        return process

    async def call_shared(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """For a call that mostly waits: beside others."""
        process = self.enter(mostly_waits=True)
        try:
            return await call_in(process, function, *arguments)
        finally:
            self.leave(process)

    def leave(self, process: PluginProcess) -> None:
        self._tenants[process] -= 1

    def close(self) -> None:
        for process in self._processes:
            process.close()


async def call_in(process: PluginProcess, function: Callable[..., Any], *arguments: Any) -> Any:
    return await asyncio.wrap_future(process.submit(function, *arguments))
