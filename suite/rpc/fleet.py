"""The replicas of one model that may fail, join and leave while the run goes on. A thread looks after each."""

import contextlib
import itertools
import threading
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, Protocol, TypeVar

from msgspec.structs import replace

from suite.common.errors import RunError, WorkerFault
from suite.common.event_loop import EventLoop
from suite.common.phases import Stopwatch
from suite.config.config import Config
from suite.config.placement import Pool
from suite.rpc.channel import Channel
from suite.rpc.joining import Dismissal, JoinerLauncher, as_joined
from suite.rpc.launcher import Launcher
from suite.rpc.messages import Hello, Load, Serve
from suite.rpc.replica import Replica
from suite.rpc.startup import Startup
from suite.rpc.usage import Usage
from suite.rpc.workers import Worker, Workers

T = TypeVar("T")
JOINED = "joined"  # the pool's name for the replicas of other jobs, in status and measurements
_POLL_SECONDS = 0.1
_LONGEST_WATCH_SECONDS = 5  # between two looks at a replica that raises no alarm


class Roster(Protocol):
    """Whoever deals out the requests. Any thread may call it."""

    def arrive(self, replica: Replica) -> None: ...

    def depart(self, replica: Replica, fault: Exception) -> None: ...


@dataclass(frozen=True)
class Surroundings:
    """Where the news of workers goes."""

    logs: Path
    observe: Callable[[Hello, Usage], None]
    warn: Callable[[int], None]  # of a signal to the run's own job
    say: Callable[[str], None]
    report: Callable[[str], None]  # that a replica came or went
    stopping: Callable[[], bool]


class Fleet:
    def __init__(self, config: Config, role: str, launcher: Launcher, surroundings: Surroundings) -> None:
        self._config, self._launcher, self.surroundings = config, launcher, surroundings
        self._pool = config.pool(role)
        self._size = config.samplers_in(self._pool)["policy" if role == "rollout" else role].replica_size
        starts = range(0, self._pool.gpus if config.has_failover(self._pool) else 0, self._size)
        self._own = {range(start, start + self._size): Future[bool]() for start in starts}  # each finds its device
        self._first_loads = {ranks: Future[None]() for ranks in self._own}
        self._load: Future[tuple[Load, bool]] = Future()
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._roster: Roster | None = None
        self._threads: list[threading.Thread] = []
        self._numbers: set[int] = set()  # the first ranks of the joiners
        self._fatal: Exception | None = None
        self.started: dict[Workers, str | None] = {}  # with the other job of those that joined
        self.replicas: list[Replica] = []
        self.restarting = len(self._own)  # the run's own that are on their way
        self.last_fault: Exception | None = None

    def start(self) -> None:
        self._loop = EventLoop()
        for ranks in self._own:
            self._threads.append(thread := threading.Thread(target=self._keep_alive, args=(ranks,), daemon=True))
            thread.start()

    def close(self) -> None:
        self._closed.set()
        for workers in list(self.started):
            workers.alarm.set()
        for thread in self._threads:
            thread.join()
        self._loop.close()

    def check(self) -> None:
        """What fails before a replica has ever been ready would fail for any, and so is the run's fault."""
        if self._fatal:
            raise self._fatal

    def found_gpus(self, check: Callable[[], None]) -> bool:
        return any(_await(found, check) for found in self._own.values())

    def load(self, command: Load, on_gpu: bool) -> None:
        self._load.set_result((command, on_gpu))

    def await_loaded(self, check: Callable[[], None]) -> None:
        for loaded in self._first_loads.values():
            _await(loaded, check)

    def attach(self, roster: Roster) -> None:
        with self._lock:
            self._roster = roster
            for replica in self.replicas:
                roster.arrive(replica)

    @property
    def workers(self) -> list[Worker]:
        return sorted((worker for each in list(self.started) for worker in each.all), key=lambda worker: worker.rank)

    @property
    def joined_gpus(self) -> int:
        return self._size * sum(replica.joined for replica in list(self.replicas))

    def admit(self, channel: Channel) -> None:
        """Look after a replica of another job, for as long as it stays."""
        job_id = channel.receive().job_id
        try:
            _, on_gpu = _await(self._load, self._check_open)
        except RunError:
            return
        pool = self._pool.model_copy(update={"roles": ("rollout",), "gpus": self._size})
        config = as_joined(self._config, pool)
        runtime = config.runtime.model_copy(update={"device": "cuda" if on_gpu else "cpu"})
        launcher = JoinerLauncher(channel, self._launcher.outside_address, job_id, pool.slurm.env)
        with self._lock:
            first = next(n for n in itertools.count(self._pool.gpus, self._size) if n not in self._numbers)
            self._numbers.add(first)
        try:
            ranks = range(first, first + self._size)
            replica, fault = self._live(config.model_copy(update={"runtime": runtime}), pool, launcher, ranks, channel)
            channel.send(Dismissal(str(fault) if fault and not (replica and replica.has_worked) else None))
        finally:
            self._numbers.remove(first)

    def _keep_alive(self, ranks: range) -> None:
        most, restarts = self._config.runtime.max_replica_restarts, 0
        while not self._closed.is_set():
            replica, _ = self._live(self._config, self._pool, self._launcher, ranks)
            restarts = 1 if replica and replica.has_worked else restarts + 1
            if self._fatal or self._closed.is_set():
                return
            if restarts > most:
                name = f"{self._pool.name} rank {ranks.start}"
                self.surroundings.report(
                    f"{name} is not started again, having used its `max_replica_restarts: {most}`."
                )
                with self._lock:
                    self.restarting -= 1
                return

    def _live(
        self, config: Config, pool: Pool, launcher: Launcher, ranks: range, offer: Channel | None = None
    ) -> tuple[Replica | None, Exception | None]:
        """Start a replica, and watch it while it lasts. Return it if it was ever ready, and any fault.

        A joiner lasts no longer than the connection on which it was offered.
        """
        Stopwatch("", lambda *_: None).attach()  # no step waits for this thread, so its time counts for none
        around, joined = self.surroundings, ranks not in self._own
        observe = (
            (lambda hello, usage: around.observe(replace(hello, pool=JOINED), usage)) if joined else around.observe
        )
        warn = (lambda _: None) if joined else around.warn
        workers = Workers([pool], launcher, around.logs, observe, warn, around.say, ranks, self._loop)
        workers.further_checks.append(self._check_open)
        if offer:
            threading.Thread(target=self._await_withdrawal, args=(offer, workers), daemon=True).start()
        replica = None
        with contextlib.ExitStack() as stack:  # the others take over its requests before it has been ended
            try:
                stack.enter_context(workers)
                self.started[workers] = (launcher.job_id or "") if joined else None
                stack.callback(self.started.pop, workers)
                replica = self._make_ready(config, workers, ranks)
                self._arrive(replica, ranks)
                _watch(workers, config.runtime.stall_timeout)
            except Exception as fault:
                if not self._closed.is_set():
                    self._lose(replica, ranks, fault)
                    return replica, fault
        return replica, None

    def _make_ready(self, config: Config, workers: Workers, ranks: range) -> Replica:
        limit = config.runtime.startup_timeout, "startup_timeout"
        on_gpu = Startup(config, workers).join()
        if ranks in self._own and not self._own[ranks].done():
            self._own[ranks].set_result(on_gpu)
        command, _ = _await(self._load, workers.check)
        workers.load(command, config.runtime.debug_worker, *limit)()
        (serving,) = workers.call(workers.all[:1], Serve(self._launcher.outside_address), *limit)
        return Replica(workers, workers.all, serving, joined=ranks not in self._own)

    def _arrive(self, replica: Replica, ranks: range) -> None:
        with self._lock:
            self.replicas.append(replica)
            self.restarting -= not replica.joined
            if self._roster:
                self._roster.arrive(replica)
        if replica.joined:
            job_id = replica.workers.launcher.job_id
            self.surroundings.report(f"{replica} has joined{f' from job {job_id}' if job_id else ''}.")
        elif self._first_loads[ranks].done():
            self.surroundings.report(f"{replica} is back.")
        else:
            self._first_loads[ranks].set_result(None)

    def _lose(self, replica: Replica | None, ranks: range, fault: Exception) -> None:
        own = ranks in self._own
        if own and not self._first_loads[ranks].done():
            self._fatal = self._fatal or fault
            return
        with self._lock:
            if own:
                self.last_fault = fault
            if replica:
                self.replicas.remove(replica)
                self.restarting += own
            if replica and self._roster:
                self._roster.depart(replica, fault)
        if not replica:
            self.surroundings.report(f"A replica could not {'start again' if own else 'join'}: {fault}")
        elif own:
            self.surroundings.report(f"A replica is lost, and its requests go back to the queue: {fault}")
        else:
            self.surroundings.report(f"{replica} has left, and its requests go back to the queue. {_gist(fault)}")

    def _await_withdrawal(self, offer: Channel, workers: Workers) -> None:
        def refuse() -> None:
            raise WorkerFault(f"Its job has ended it. Its logs are in {self.surroundings.logs}.")

        with contextlib.suppress(OSError):
            offer.receive()
        workers.further_checks.append(refuse)
        workers.alarm.set()

    def _check_open(self) -> None:
        if self._closed.is_set():
            raise RunError("the run has ended.")


def _await(result: Future[T], check: Callable[[], None]) -> T:
    while futures.wait([result], _POLL_SECONDS).not_done:
        check()
    return result.result()


def _watch(workers: Workers, stall_timeout: float) -> NoReturn:
    """Raise a replica's first fault. A death raises the alarm, so hundreds of these threads can sleep."""
    while True:
        workers.check()
        workers.ping(stall_timeout / 4)  # even if it is idle, since its node may wait for it to fetch the weights
        workers.check_progress(stall_timeout, "stall_timeout")
        workers.alarm.wait(min(stall_timeout / 16, _LONGEST_WATCH_SECONDS))


def _gist(fault: Exception) -> str:
    """A job that is preempted needs no log shown."""
    return str(fault) if getattr(fault, "cause", None) else str(fault).partition("\n")[0]
