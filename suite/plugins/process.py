"""A process for users' code, so that a call that hangs or crashes cannot take the controller with it.

The pools of loky and the standard library cannot send a call to a chosen process, stop one call, or lose one process
and keep the others.
"""

import contextlib
import fcntl
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, Literal

from suite.common import debugger
from suite.common.errors import ConfigError, RunError

_LOADING_SECONDS = 300
_GRACE_SECONDS = 5  # for an overdue call to heed its alarm, before its process is killed
_POLL_SECONDS = 0.5


class CallFailed(RunError):
    """`fatal` is a ConfigError or RunError from inside the process, whose text is ready for the user."""

    def __init__(self, outcome: Literal["raised", "timeout", "fatal"], text: str) -> None:
        super().__init__(text)
        self.outcome = outcome
        self.was_shared = False  # it ended with a process that ran other calls too, any of which may be to blame


class ProcessDied(CallFailed):
    def __init__(self, status: int) -> None:
        names = {-number: number.name for number in signal.Signals}
        cause = f"from {names[status]}" if status in names else f"with status {status}"
        super().__init__("raised", f"its process died {cause}")


class PluginProcess:
    """It starts when it is first needed, and again after it died. Each start begins with a call of `load`."""

    def __init__(self, name: str, load: partial[Any], timeout: float | None = None, retires: bool = False) -> None:
        """`retires` is for calls that run in threads, which cannot be stopped. After a time-out, later calls get a new
        process, and the old one is killed once it has answered its own.
        """
        self._name, self._load, self._timeout, self._retires = name, load, timeout, retires
        self._children: list[_Child] = []  # the present one is the last
        self._sender = ThreadPoolExecutor(1)  # starting takes seconds, and a busy process reads late
        self._lock = threading.Lock()
        self._closed = False

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        """Run a module-level function in the process, and await its result there if that is awaitable.

        The arguments and the result travel as JSON. Plain calls run in order.
        """
        result: Future[Any] = Future()
        result.set_running_or_notify_cancel()  # a call that is under way cannot be taken back

        def send() -> None:
            try:
                while not self._started().send(result, function, arguments, self._timeout):
                    pass
            except Exception as error:
                result.set_exception(error)

        self._sender.submit(send)
        return result

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self.submit(function, *arguments).result()

    def close(self) -> None:
        """From any thread. Calls that are under way end at once."""
        with self._lock:
            self._closed = True
        for child in self._children:
            child.kill()

    def _started(self, retry: bool = True) -> "_Child":
        with self._lock:
            if self._closed:
                raise RunError(f"the {self._name} processes have been stopped.")
            self._children = [child for child in self._children if child.alive]
            if self._children and not self._children[-1].retired:
                return self._children[-1]
            self._children.append(child := _Child(self._name, self._retires))
        loaded: Future[Any] = Future()
        child.send(loaded, self._load.func, self._load.args, _LOADING_SECONDS if self._timeout else None)
        try:
            loaded.result()
        except CallFailed as failure:
            child.kill()
            if retry and isinstance(failure, ProcessDied):  # Slurm's warning ends a process that has no handler yet
                return self._started(retry=False)
            problem = f"Loading {', '.join(self._load.args)} failed: {failure}."
            raise ConfigError(str(failure) if failure.outcome == "fatal" else problem) from None
        return child


class _Child:
    def __init__(self, name: str, retires: bool) -> None:
        ours, theirs = socket.socketpair()
        lifeline, held_end = os.pipe()
        with theirs, os.fdopen(lifeline):
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "suite.plugins.serving", str(theirs.fileno()), name],
                env=os.environ | _without_proxy(),
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), lifeline],
                start_new_session=True,
            )
            _kill_group_when_closed(lifeline, self._process.pid)
        self.alive, self.retired, self._retires = True, False, retires
        self._connection = Connection(os.dup(ours.fileno()))
        self._numbers = itertools.count()
        self._pending: dict[int, Future[Any]] = {}
        self._timeout: float | None = None
        self._heard = 0.0  # or when a call came while none was under way
        self._failure: Callable[[], CallFailed] | None = None
        self._lock, self._sending = threading.Lock(), threading.Lock()
        self._reaper = threading.Thread(target=_reap, args=(self._process, ours, held_end), daemon=True)
        self._reaper.start()
        threading.Thread(target=self._read, daemon=True).start()

    def send(
        self, result: Future[Any], function: Callable[..., Any], arguments: Sequence[Any], timeout: float | None
    ) -> bool:
        """False if it has just retired, and so does not take the call."""
        number = next(self._numbers)
        data = json.dumps([number, f"{function.__module__}:{function.__name__}", arguments, timeout])
        with self._lock:
            if self.retired:
                return False
            if self._failure:
                result.set_exception(self._failure())
                return True
            if not self._pending:
                self._heard = debugger.clock()
            self._pending[number], self._timeout = result, timeout
        self._write(data)
        return True

    def kill(self) -> int:
        """Return the exit status."""
        self.alive = False
        self._process.kill()
        self._reaper.join()
        return self._process.returncode

    def _write(self, data: str) -> None:
        with self._sending, contextlib.suppress(OSError):  # the reading thread reports the death
            self._connection.send_bytes(data.encode())

    def _read(self) -> None:
        """Each call is answered within its time, so a longer silence means that the process is stuck."""
        overdue = False
        with contextlib.suppress(EOFError, OSError):
            while not overdue and (self._pending or not self.retired):
                if self._connection.poll(_POLL_SECONDS):
                    self._take(*json.loads(self._connection.recv_bytes()))
                elif self._pending and self._timeout:
                    overdue = debugger.clock() - self._heard > self._timeout + _GRACE_SECONDS
        status = self.kill()
        with self._lock:
            self._failure = self._timed_out if overdue else partial(ProcessDied, status)
        for result in self._pending.values():
            failure = self._failure()
            failure.was_shared = len(self._pending) > 1
            result.set_exception(failure)

    def _take(self, number: int | None, outcome: Any, content: Any) -> None:
        if number is None:
            self._write(json.dumps(debugger.converse(content)))
        self._heard = debugger.clock()
        if number is None:
            return
        with self._lock:
            result = self._pending.pop(number)
            self.retired |= self._retires and outcome == "timeout"
        if outcome == "ok":
            result.set_result(content)
        else:
            result.set_exception(self._timed_out() if outcome == "timeout" else CallFailed(outcome, content))

    def _timed_out(self) -> CallFailed:
        return CallFailed("timeout", f"there was no answer within {self._timeout:g} s")


def _without_proxy() -> dict[str, str]:
    """Clusters often set a proxy, through which HTTP clients would send their calls to the run's own endpoint."""
    hosts = ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "127.0.0.1"]))
    return {} if hosts.startswith("*") else {"no_proxy": hosts, "NO_PROXY": hosts}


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
