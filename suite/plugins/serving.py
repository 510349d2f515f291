"""The inside of a plug-in's process. It answers in JSON: plain calls one at a time, and async ones side by side."""

import asyncio
import contextlib
import faulthandler
import inspect
import json
import os
import pkgutil
import queue
import signal
import sys
import threading
import time
from collections.abc import Awaitable, Iterator
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from suite.common import debugger
from suite.common.errors import ConfigError, RunError
from suite.plugins.loading import event_loop

_PLAIN = None  # stands for the plain call that is running, as no task is meanwhile
_AGAIN_SECONDS = 0.5  # until the alarm rings again for a call that has not heeded it


class _Overdue(BaseException):
    """Not an Exception, which the user's code might catch."""


class _Server:
    """Plain calls run outside the event loop, so that they can start one of their own."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._loop = connection, event_loop()
        self._calls: asyncio.Queue[Any] = asyncio.Queue()
        self._typed: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._sending = threading.Lock()
        self._deadlines: dict[asyncio.Task[Any] | None, float] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def serve(self) -> NoReturn:
        threading.Thread(target=self._listen, daemon=True).start()
        while True:
            number, function, arguments, timeout = self._loop.run_until_complete(self._calls.get())
            with self._answering(number, _PLAIN, timeout) as answer:
                result = pkgutil.resolve_name(function)(*arguments)
                if not inspect.isawaitable(result):
                    answer.append(result)
                    continue
                self._tasks.add(task := self._loop.create_task(self._finish(number, result, timeout)))
                task.add_done_callback(self._tasks.remove)

    def ask(self, text: str) -> str:
        """For a debugger. The deadlines wait meanwhile."""
        signal.setitimer(signal.ITIMER_REAL, 0)
        started = time.monotonic()
        self._send(None, "prompt", text)
        line = self._typed.get()
        self._deadlines = {call: each + time.monotonic() - started for call, each in self._deadlines.items()}
        self._set_alarm()
        return line

    def _listen(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])  # it must interrupt the main thread
        with contextlib.suppress(EOFError, OSError):  # the controller has gone
            while True:
                message = json.loads(self._connection.recv_bytes())
                if isinstance(message, str):
                    self._typed.put(message)
                else:
                    self._loop.call_soon_threadsafe(self._calls.put_nowait, message)
        os.killpg(0, signal.SIGKILL)  # with whatever the user's code has started

    async def _finish(self, number: int, result: Awaitable[Any], timeout: float | None) -> None:
        with self._answering(number, asyncio.current_task(), timeout) as answer:
            answer.append(await result)

    @contextlib.contextmanager
    def _answering(self, number: int, call: asyncio.Task[Any] | None, timeout: float | None) -> Iterator[list[Any]]:
        """Send the result that the block appends, or how it failed. The process keeps its state."""
        results: list[Any] = []
        deadline = time.monotonic() + (timeout or float("inf"))
        try:
            try:
                if timeout:
                    signal.signal(signal.SIGALRM, self._ring)
                    self._deadlines[call] = deadline
                    self._set_alarm()
                yield results
            finally:
                self._deadlines.pop(call, None)
                self._set_alarm()
        except (ConfigError, RunError) as error:
            self._send(number, "fatal", str(error))
        except BaseException as error:
            overdue = isinstance(error, _Overdue | asyncio.CancelledError) and time.monotonic() >= deadline
            self._send(number, "timeout" if overdue else "raised", f"{type(error).__name__}: {error}")
        else:
            for result in results:
                self._send(number, "ok", result)

    def _set_alarm(self) -> None:
        left = [deadline - time.monotonic() for deadline in self._deadlines.values()]
        signal.setitimer(signal.ITIMER_REAL, min((each if each > 0 else _AGAIN_SECONDS for each in left), default=0))

    def _ring(self, *_: object) -> None:
        """An overdue call is interrupted if it is running, even in a system call, and is otherwise cancelled."""
        overdue = [call for call, deadline in self._deadlines.items() if deadline <= time.monotonic()]
        self._set_alarm()
        for task in filter(None, overdue):
            self._loop.call_soon_threadsafe(task.cancel)
        if asyncio.current_task(self._loop) in overdue:
            raise _Overdue

    def _send(self, number: int | None, outcome: str, content: Any) -> None:
        sys.stdout.flush()
        # Text that is not Unicode could be neither tokenised nor logged.
        data = json.dumps([number, outcome, content], ensure_ascii=False).encode(errors="replace")
        with self._sending, contextlib.suppress(OSError):  # the listening thread ends the process
            self._connection.send_bytes(data)


if __name__ == "__main__":
    os.set_inheritable(int(sys.argv[1]), False)
    # Slurm's warning; the controller still has a step to finish. Programs started from here would inherit SIG_IGN.
    signal.signal(signal.SIGTERM, lambda *_: None)
    faulthandler.enable()
    server = _Server(Connection(int(sys.argv[1])))
    debugger.install(sys.argv[2], server.ask)
    server.serve()
