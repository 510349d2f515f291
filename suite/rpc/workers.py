"""The controller's side of its workers. Every wait has a deadline and watches for a dead or failed worker."""

import collections
import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

from msgspec.structs import replace

from suite.common import debugger, phases
from suite.common.errors import RunError
from suite.common.event_loop import EventLoop
from suite.config.placement import Pool
from suite.rpc import faults, messages
from suite.rpc.channel import Channel, Listener
from suite.rpc.launcher import Launcher, Process, Ticket, end_processes
from suite.rpc.line import Line
from suite.rpc.messages import Hello, Message, Notice, Prefetched, Progress, Reply, phase_of
from suite.rpc.store import StoreServer
from suite.rpc.usage import Usage

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 0.5  # for a death to show, since its peers' errors may arrive first
_ANSWER_SECONDS = 5
_CLOSED = "the workers have been stopped."


class Call(Future[Any]):
    """A command's reply, once it has come."""

    def __init__(self, worker: "Worker", phase: str) -> None:
        super().__init__()
        self.worker, self.phase = worker, phase
        self.sent = debugger.clock()


@dataclass(eq=False)
class Worker:
    pool: Pool
    rank: int
    process: Process | None = None
    channel: Channel | None = None
    hello: Future[Hello] = field(default_factory=Future)
    awaited: collections.deque[Call] = field(default_factory=collections.deque)
    heard: float = 0.0  # when it last made progress
    stack: Future[str] | None = None
    # By model, who takes the news of its sampler.
    listeners: dict[str, Callable[[Progress | Prefetched], None]] = field(default_factory=dict)

    def __str__(self) -> str:
        place = f" (node {self.hello.result().node}, pid {self.hello.result().pid})" if self.channel else ""
        return f"{'+'.join(self.pool.roles)} rank {self.rank}{place}"


class Workers:
    def __init__(
        self,
        pools: Sequence[Pool],
        launcher: Launcher,
        logs: Path,
        observe: Callable[[Hello, Usage], None] = lambda *_: None,
        warn: Callable[[int], None] = lambda _: None,
        say: Callable[[str], None] = print,
        ranks: range | None = None,
        loop: EventLoop | None = None,
    ) -> None:
        """`observe` gets the workers' measurements, `warn` their signals, and `say` each of their notes once.

        With `ranks`, they are only those of one replica, which shares `loop` with the others.
        Any thread may use the methods.
        """
        self._observe, self._warn, self._say = observe, warn, say
        self._shared_loop = loop
        self._noted: dict[str, Worker] = {}  # who sent each text first
        self.launcher, self._pools, self._logs = launcher, pools, logs
        self._ranks = {pool.name: ranks or range(pool.gpus) for pool in pools}
        self.all = [Worker(pool, rank) for pool in pools for rank in self._ranks[pool.name]]
        self.further_checks: list[Callable[[], None]] = []  # that raise for faults elsewhere
        self.alarm = threading.Event()  # set once `check` has something to raise, unless only a process shows it
        self._by_place = {(worker.pool.name, worker.rank): worker for worker in self.all}
        self._faults: list[tuple[Worker, messages.Failure | None]] = []  # None: it vanished
        self._sending = threading.RLock()
        self._closed = False
        self._thread = threading.local()

    def __enter__(self) -> Self:
        self._loop = self._shared_loop or EventLoop()
        self._lines = {worker: Line(self._loop) for worker in self.all}
        self._listener = Listener(self.launcher.address, Reply | Notice, self._attend)
        self.store = StoreServer(self.launcher.address)
        access = self._listener.access
        try:
            for pool in self._pools:
                ranks, logs = self._ranks[pool.name], str(self._logs)
                ticket = Ticket(
                    access.address, access.port, access.secret.hex(), pool.name, logs, first_rank=ranks.start
                )
                started = self.launcher.start(pool, ticket, ranks)
                for worker, process in zip(self.of(pool.name), itertools.cycle(started)):
                    worker.process = process
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        """A worker exits when its connection closes. Signals deal with those that cannot."""
        self._closed = True
        self._listener.close()
        with self._sending:
            for worker in self.all:
                worker.hello.cancel()
                if worker.channel:
                    worker.channel.hang_up()
        processes = [worker.process for worker in self.all if worker.process]
        end_processes(processes, patience=3 if all(worker.channel for worker in self.all) else 0)
        self.store.close()
        if not self._shared_loop:
            self._loop.close()

    def of(self, *roles: str) -> list[Worker]:
        return [worker for worker in self.all if set(roles) & set(worker.pool.roles)]

    def on_megatron(self) -> list[Worker]:
        """The trainer's and the teachers'."""
        return [worker for worker in self.all if set(worker.pool.roles) - {"rollout", "judge"}]

    def load(self, command: messages.Load, debugged: str | None, timeout: float, key: str) -> Callable[[], object]:
        """Return at once. The result waits until all have loaded their models."""
        calls = []
        for worker in self.all:
            names = [f"{role}-{worker.rank}" for role in worker.pool.roles]
            calls.append(self.send(worker, replace(command, debug=debugged in names)))
        return partial(self.wait, calls, "start", timeout, key)

    def together(self) -> contextlib.AbstractContextManager[Any]:
        """Around the sends of one collective, so that all workers get several threads' commands in one order."""
        return self._sending

    def send(self, worker: Worker, command: Message) -> Call:
        call = Call(worker, phase_of(command))
        with self._sending:
            self._post(worker, command, call)
        return call

    def call(self, workers: Sequence[Worker], command: Message, timeout: float, key: str) -> list[Any]:
        return self.call_each([(worker, command) for worker in workers], phase_of(command), timeout, key)

    def call_each(self, commands: Sequence[tuple[Worker, Message]], phase: str, timeout: float, key: str) -> list[Any]:
        with self.together():
            calls = [self.send(worker, command) for worker, command in commands]
        return self.wait(calls, phase, timeout, key)

    def wait(self, calls: Sequence[Call], phase: str, timeout: float, key: str) -> list[Any]:
        """Give up after `timeout` seconds in which none of their workers made progress; `key` is its setting."""
        with phases.phase(phase):
            started = debugger.clock()
            while late := futures.wait(calls, _POLL_SECONDS).not_done:
                if also_check := getattr(self._thread, "check", None):
                    also_check()
                self.check()
                if debugger.clock() - max(started, *(call.worker.heard for call in calls)) > timeout:
                    waited_for = [call.worker for call in calls if call in late]
                    raise faults.hang(self.stacks(waited_for), phase, timeout, key)
            return [call.result() for call in calls]

    def watch_also(self, check: Callable[[], None]) -> None:
        """This thread's waits also call `check`, which may raise to give them up."""
        self._thread.check = check

    def check(self) -> None:
        """Raise the first fault, if there has been any."""
        if self._closed:
            raise RunError(_CLOSED)
        ended = [worker for worker in self.all if worker.process and worker.process.poll() is not None]
        if not (self._faults or ended):
            for check in self.further_checks:
                check()
            return
        time.sleep(_GRACE_SECONDS)
        ended.sort(key=lambda worker: worker.channel is not None)
        if vanished := [worker for worker, failure in self._faults if failure is None] or ended:
            raise faults.death(vanished[0], self._logs)
        worker, failure = self._faults[0]
        assert failure
        raise faults.failure(worker, failure)

    def check_progress(self, timeout: float, key: str, phase: str | None = None) -> None:
        """Where nobody waits for the replies: raise if a command, of any or of this phase, stalls for so long."""
        with contextlib.suppress(IndexError):  # it has just been answered
            calls = [worker.awaited[0] for worker in self.all if worker.awaited]
            if late := [call for call in calls if phase in (None, call.phase)]:
                since = max(min(call.sent for call in late), *(call.worker.heard for call in late))
                if debugger.clock() - since > timeout:
                    raise faults.hang(self.stacks([call.worker for call in late]), late[0].phase, timeout, key)

    def ping(self, quiet: float) -> None:
        """Give those that have been idle for so many seconds a command, which `check_progress` then watches."""
        with self._sending:
            for worker in self.all:
                if not worker.awaited and debugger.clock() - worker.heard > quiet:
                    self.send(worker, messages.Ping())

    def tell(self, worker: Worker, aside: Message) -> None:
        """Send what stands outside the order of commands."""
        with self._sending:
            self._post(worker, aside)

    def stacks(self, workers: Sequence[Worker]) -> dict[Worker, str | None]:
        """None for a worker that does not answer."""
        with self._sending:
            for worker in () if self._closed else workers:
                if worker.stack is None or worker.stack.done():
                    worker.stack = Future()
                    self._post(worker, messages.AskStacks())
            asked = {worker: worker.stack for worker in workers if worker.stack}
        futures.wait([stack for worker, stack in asked.items() if worker.channel], _ANSWER_SECONDS)
        return {worker: stack.result() if stack.done() else None for worker, stack in asked.items()}

    def _post(self, worker: Worker, message: Message, call: Call | None = None) -> None:
        if self._closed:
            raise RunError(_CLOSED)
        if call:
            worker.awaited.append(call)
        self._lines[worker].send(message)

    def _attend(self, channel: Channel) -> None:
        hello = channel.receive()
        worker = self._by_place[hello.pool, hello.rank]
        with self._sending:
            if not worker.hello.set_running_or_notify_cancel():
                return  # the run ended while it was starting
            worker.channel = channel
            worker.hello.set_result(hello)
            ended = self._lines[worker].connect(channel, partial(self._take, worker))
        with contextlib.suppress(futures.CancelledError):  # the run has ended
            ended.result()
        self._note_fault(worker, None)

    def _note_fault(self, worker: Worker, failure: messages.Failure | None) -> None:
        self._faults.append((worker, failure))
        self.alarm.set()

    def _take(self, worker: Worker, message: Reply | Notice) -> None:
        match message:
            case Usage():
                self._observe(worker.hello.result(), message)
            case messages.Note():
                if message.text not in self._noted and self._noted.setdefault(message.text, worker) is worker:
                    self._say(f"Note: {worker}: {message.text}")
            case messages.Signalled():
                self._warn(message.number)
            case messages.Stacks() if worker.stack:
                worker.stack.set_result(message.text)
            case messages.DebuggerPrompt():
                threading.Thread(target=self._converse, args=(worker, message.text), daemon=True).start()
            case Progress() | Prefetched():
                worker.heard = debugger.clock()
                worker.listeners[message.model](message)
            case messages.Failure():
                self._note_fault(worker, message)
            case _:
                worker.heard = debugger.clock()
                if not isinstance(message, messages.Heartbeat):
                    worker.awaited.popleft().set_result(message)

    def _converse(self, worker: Worker, prompt: str) -> None:
        self._lines[worker].send(messages.Typed(debugger.converse(prompt)))
