"""The controller's side of its workers. Every wait has a deadline and watches for a dead or failed worker."""

import collections
import contextlib
import os
import secrets
import signal
import socket
import threading
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from suite.config.placement import Pool
from suite.errors import ConfigError, RunError
from suite.runtime.channel import Channel
from suite.runtime.launcher import Launcher, Process, Ticket, worker_log
from suite.runtime.messages import Failure, Hello, Message, Progress, Reply
from suite.telemetry import phases
from suite.telemetry.usage import Usage

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 0.5  # for a death to show, since its peers' errors may arrive first


@dataclass(eq=False)
class Worker:
    pool: Pool
    rank: int
    process: Process | None = None
    channel: Channel | None = None
    hello: Future[Hello] = field(default_factory=Future)
    awaited: collections.deque[Future[Any]] = field(default_factory=collections.deque)
    # Sends wait for the connection, and block on a frozen worker, so each worker has a thread for them.
    outbox: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1))

    def __str__(self) -> str:
        place = f" (node {self.hello.result().node}, pid {self.hello.result().pid})" if self.channel else ""
        return f"{'+'.join(self.pool.roles)} rank {self.rank}{place}"


class Workers:
    def __init__(
        self,
        pools: Sequence[Pool],
        launcher: Launcher,
        logs: Path,
        observe: Callable[[Hello, Usage], None] | None = None,
    ) -> None:
        self._observe = observe
        self.launcher, self._pools, self._logs = launcher, pools, logs
        self.all = [Worker(pool, rank) for pool in pools for rank in range(pool.gpus)]
        self._secret = secrets.token_bytes(32)
        self._faults: list[tuple[Worker, Failure | None]] = []  # None: it vanished
        self._last_progress = time.monotonic()

    def __enter__(self) -> Self:
        self._listener = socket.create_server((self.launcher.address, 0), backlog=4096)
        threading.Thread(target=self._accept, daemon=True).start()
        address, port = self._listener.getsockname()
        try:
            for pool in self._pools:
                started = self.launcher.start(
                    pool, Ticket(address, port, self._secret.hex(), pool.name, str(self._logs))
                )
                for worker in self.of(pool.name):
                    worker.process = started[worker.rank % len(started)]
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        """A worker exits when its connection closes. Signals deal with those that cannot."""
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        for worker in self.all:
            worker.hello.cancel()
            worker.outbox.shutdown(wait=False, cancel_futures=True)
            if worker.channel:
                worker.channel.close()
        running = {worker.process for worker in self.all if worker.process}
        patience = 3 if all(worker.channel for worker in self.all) else 0
        for seconds, last_word in ((patience, signal.SIGTERM), (7, signal.SIGKILL), (5, signal.SIGKILL)):
            deadline = time.monotonic() + seconds
            while (running := {p for p in running if p.poll() is None}) and time.monotonic() < deadline:
                time.sleep(0.02)
            for process in running:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, last_word)

    def of(self, *roles: str) -> list[Worker]:
        return [worker for worker in self.all if set(roles) & set(worker.pool.roles)]

    def send(self, worker: Worker, command: Message) -> Future[Any]:
        def deliver() -> None:
            worker.hello.result()
            assert worker.channel
            worker.channel.send(command)  # if this fails, the reading thread reports the loss

        reply: Future[Any] = Future()
        worker.awaited.append(reply)
        worker.outbox.submit(deliver)
        return reply

    def wait(self, replies: Sequence[Future[Any]], phase: str, timeout: float, key: str) -> list[Any]:
        """Give up after `timeout` seconds in which no worker made progress; `key` is the setting for it."""
        with phases.phase(phase):
            return self._wait(replies, phase, timeout, key)

    def _wait(self, replies: Sequence[Future[Any]], phase: str, timeout: float, key: str) -> list[Any]:
        self._last_progress = time.monotonic()
        while futures.wait(replies, _POLL_SECONDS).not_done:
            self.check()
            if time.monotonic() - self._last_progress > timeout:
                late = [str(worker) for worker in self.all if worker.awaited]
                names = ", ".join(late[:8]) + f" and {len(late) - 8} more" * (len(late) > 8)
                raise RunError(
                    f"no progress for {timeout:g} s in the phase {phase}; waiting for {names}. "
                    f"Their logs are in {self._logs}. If the work is only slow, raise `{key}`."
                )
        return [reply.result() for reply in replies]

    def check(self) -> None:
        """Raise the first fault, if there has been any."""
        ended = [worker for worker in self.all if worker.process and worker.process.poll() is not None]
        if not (self._faults or ended):
            return
        time.sleep(_GRACE_SECONDS)
        ended.sort(key=lambda worker: worker.channel is not None)
        if vanished := [worker for worker, failure in self._faults if failure is None] or ended:
            raise RunError(self._obituary(vanished[0]))
        worker, failure = self._faults[0]
        assert failure
        raise (
            ConfigError(failure.text) if failure.users_fault else RunError(f"{worker} failed:\n{failure.text.rstrip()}")
        )

    def _obituary(self, worker: Worker) -> str:
        status = worker.process and worker.process.poll()
        text = f"{worker} died"
        if status and status < 0:
            text += f" from {signal.Signals(-status).name}"
        elif status:
            text += f" with exit status {status}"
        if status in (-signal.SIGKILL, 128 + signal.SIGKILL):
            text += ". Unless someone killed it, the node or the job probably ran out of memory"
        for path in (
            worker_log(self._logs, worker.pool.name, worker.rank),
            self._logs / f"{worker.pool.name}-start.log",
        ):
            with contextlib.suppress(OSError), path.open("rb") as file:
                file.seek(max(0, path.stat().st_size - 4000))
                if lines := file.read().decode(errors="replace").splitlines()[-30:]:
                    text += f"\nThe end of {path}:\n" + "\n".join(f"  {line}" for line in lines)
        return text

    def _accept(self) -> None:
        with contextlib.suppress(OSError):  # the listener was closed
            while True:
                threading.Thread(target=self._read, args=(self._listener.accept()[0],), daemon=True).start()

    def _read(self, connection: socket.socket) -> None:
        try:
            channel = Channel(connection, self._secret, accepting=True, receives=Reply)
            hello = channel.receive()
        except OSError:
            return  # a stranger
        worker = self.of(hello.pool)[hello.rank]
        if not worker.hello.set_running_or_notify_cancel():
            return channel.close()  # the run ended while it was starting
        worker.channel = channel
        worker.hello.set_result(hello)
        try:
            while True:
                if isinstance(message := channel.receive(), Usage):
                    if self._observe:
                        self._observe(hello, message)
                    continue
                self._last_progress = time.monotonic()
                if isinstance(message, Failure):
                    self._faults.append((worker, message))
                elif not isinstance(message, Progress):
                    worker.awaited.popleft().set_result(message)
        except OSError:
            self._faults.append((worker, None))
