"""Processes for users' code, so that a call that hangs or crashes cannot take the controller with it.

The pools of loky and the standard library cannot send a call to a chosen process, stop one call, or lose one process
and keep the others.
"""

import contextlib
import fcntl
import json
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, Literal, TypeVar

from suite.common import debugger
from suite.common.errors import ConfigError, RunError

T = TypeVar("T")
_LOADING_SECONDS = 300
_GRACE_SECONDS = 5  # for an overdue call to heed its alarm, before its process is killed


class CallFailed(RunError):
    """`fatal` is a ConfigError or RunError from inside the process, whose text is ready for the user."""

    def __init__(self, outcome: Literal["raised", "timeout", "fatal"], text: str) -> None:
        super().__init__(text)
        self.outcome = outcome


class ProcessDied(CallFailed):
    def __init__(self, status: int) -> None:
        names = {-number: number.name for number in signal.Signals}
        cause = f"from {names[status]}" if status in names else f"with status {status}"
        super().__init__("raised", f"its process died {cause}")


class PluginProcess:
    """It starts when it is first needed, and again after it died. Each start begins with a call of `load`."""

    def __init__(self, name: str, load: partial[Any], timeout: float | None = None) -> None:
        self._name, self._load, self._timeout = name, load, timeout
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self._closed = False

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Run a module-level function in the process. Its arguments and its result travel as JSON."""
        self.start()
        return self._call(function, arguments, self._timeout)

    def start(self, retry: bool = True) -> None:
        if self._process:
            return
        self._spawn()
        try:
            self._call(self._load.func, self._load.args, _LOADING_SECONDS if self._timeout else None)
        except CallFailed as failure:
            self._kill()
            if retry and isinstance(failure, ProcessDied):  # Slurm's warning ends a process that has no handler yet
                return self.start(retry=False)
            problem = f"Loading {', '.join(self._load.args)} failed: {failure}."
            raise ConfigError(str(failure) if failure.outcome == "fatal" else problem) from None

    def close(self) -> None:
        """From any thread. A call that is under way ends at once."""
        self._closed = True
        self._kill()

    def _spawn(self) -> None:
        with self._lock:
            if self._closed:
                raise RunError(f"the {self._name} processes have been stopped.")
            ours, theirs = socket.socketpair()
            lifeline, held_end = os.pipe()
            with theirs, os.fdopen(lifeline):
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "suite.plugins.serving", str(theirs.fileno()), self._name],
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno(), lifeline],
                    start_new_session=True,
                )
                _kill_group_when_closed(lifeline, self._process.pid)
            self._connection = Connection(os.dup(ours.fileno()))
            self._reaper = threading.Thread(target=_reap, args=(self._process, ours, held_end), daemon=True)
            self._reaper.start()

    def _call(self, function: Callable[..., Any], arguments: Sequence[Any], timeout: float | None) -> Any:
        request = [f"{function.__module__}:{function.__name__}", arguments, timeout]
        outcome, content = self._exchange(request, timeout)
        while outcome == "prompt":
            outcome, content = self._exchange(debugger.converse(content), timeout)
        if outcome == "timeout":
            raise CallFailed(outcome, f"there was no answer within {timeout:g} s")
        if outcome != "ok":
            raise CallFailed(outcome, content)
        return content

    def _exchange(self, request: Any, timeout: float | None) -> Any:
        try:
            self._connection.send_bytes(json.dumps(request).encode())
            if self._connection.poll(timeout + _GRACE_SECONDS if timeout else None):
                return json.loads(self._connection.recv_bytes())
        except (EOFError, OSError):
            raise ProcessDied(self._kill()) from None
        self._kill()
        return "timeout", None

    def _kill(self) -> int:
        """Return the exit status."""
        with self._lock:
            process, self._process = self._process, None
            if process is None:
                return -signal.SIGKILL
            process.kill()
            self._reaper.join()
            return process.returncode


def _kill_group_when_closed(pipe: int, group: int) -> None:
    """Have the kernel kill the group once the pipe's other end closes, as it does however the controller ends.

    A watchdog thread would never run while the user's code spins in C."""
    fcntl.fcntl(pipe, fcntl.F_SETOWN, -group)
    fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)


def _reap(process: subprocess.Popen[bytes], ours: socket.socket, held_end: int) -> None:
    """When a process ends, so do those that it started, and any wait for its answer."""
    process.wait()
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    os.close(held_end)
    with ours, contextlib.suppress(OSError):
        ours.shutdown(socket.SHUT_RDWR)


class PluginPool:
    """A task is a function of a process, which it has to itself. Give a pool's tasks all a `home`, or none."""

    def __init__(self, processes: Sequence[PluginProcess]) -> None:
        self._processes = processes
        self._queues = [ThreadPoolExecutor(1) for _ in processes]
        self._shared_queue = ThreadPoolExecutor(max(1, len(processes)))
        self._idle = queue.LifoQueue[PluginProcess]()  # so that no more start than are needed
        for process in processes:
            self._idle.put(process)

    def submit(self, task: Callable[[PluginProcess], T], home: int | None = None) -> Future[T]:
        """Tasks with the same `home` run in order in one process, and share its state. Others take any that is idle."""
        if home is None:
            return self._shared_queue.submit(self._in_idle_process, task)
        index = home % len(self._processes)
        return self._queues[index].submit(task, self._processes[index])

    def close(self) -> None:
        for process in self._processes:
            process.close()
        for threads in (self._shared_queue, *self._queues):
            threads.shutdown(wait=False, cancel_futures=True)  # one may be reading a debugger's prompt

    def _in_idle_process(self, task: Callable[[PluginProcess], T]) -> T:
        process = self._idle.get()
        try:
            return task(process)
        finally:
            self._idle.put(process)
