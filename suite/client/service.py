"""The rollout service: the replicas of one model behind one queue. All sampling goes through one."""

import threading
import time
from functools import partial

from suite.client.dispatch import Dispatch
from suite.client.jobs import Job, Seat
from suite.client.weight_routes import WeightRoutes
from suite.common.errors import NoReplicas, RunError
from suite.common.event_loop import EventLoop
from suite.config.config import Config
from suite.rpc.fleet import Fleet
from suite.rpc.messages import Generate, Prefetched, Progress, Publish, Request, Serve, Snapshot
from suite.rpc.replica import Replica
from suite.rpc.workers import Workers


class RolloutService:
    """`submit` and `stop` are for the event loop. Any other thread may call the rest."""

    def __init__(self, config: Config, model: str, workers: Workers, fleet: Fleet | None, loop: EventLoop) -> None:
        """`workers` has the trainer, and any replicas that live and die with it."""
        self._config, self._model, self._workers, self._fleet, self._loop = config, model, workers, fleet, loop
        pool = config.pool("rollout" if model == "policy" else config.role_of(model))
        own = config.samplers_in(pool)[model]
        self._is_trained = own.inference is None
        self._loses_weights = config.paging.sleep_level == 2 and len(pool.roles) > 1
        self._limit = config.runtime.stall_timeout, "stall_timeout"
        self._repeats = config.samples_repeatably and model != "judge"
        self._dispatch = Dispatch(model, pool.gpus // own.replica_size if self._repeats else None)
        self._seats: dict[Replica, Seat] = {}
        self._own_kind: object = None
        self._uncompared: list[tuple[Seat, Progress]] = []  # from joiners that were ready before the run's own
        self._routes: WeightRoutes | None = None
        self._publishing = threading.Lock()
        self._version = self._snapshot = -1 if self._is_trained else 0
        self._deserted_since: float | None = None

        ranks, size = workers.of(pool.name), own.replica_size
        self._fixed = [Replica(workers, ranks[first : first + size]) for first in range(0, len(ranks), size)]
        for replica in self._fixed:
            self.arrive(replica)
        if fleet:
            fleet.attach(self)

    @property
    def replicas(self) -> int:
        """How many are ready to sample."""
        return sum(seat.room is not None for seat in list(self._dispatch.seats))

    @property
    def busy(self) -> bool:
        return self._dispatch.busy

    def submit(self, request: Request, version: int, after: Job | None = None) -> Job:
        """One completion, by weights of that version or a later one. It continues the turn `after`."""
        version = version if self._is_trained else 0
        return self._dispatch.submit(Job(request, version, after.home if after else None))

    def stop(self, job: Job) -> None:
        self._dispatch.stop(job)

    def publish(self, version: int) -> None:
        """Offer the replicas the weights that the trainer has now, which are those of `version`."""
        with self._publishing:
            if not self._is_trained or version < self._version + (not self._loses_weights):
                return
            workers = self._workers
            if self._fixed:
                everything = self._version < 0 or self._loses_weights
                workers.call(workers.of("train", "rollout"), Publish(version, everything), *self._limit)
            if not self._routes and self._fleet and (self._fleet.replicas or not self._fixed):
                self._routes = self._open_routes()
            if self._routes:  # even with no replica to fetch it: one that came back must not find an older one
                workers.call(workers.of("train"), Snapshot(version), *self._limit)
            self._version = version
            self._loop.call(self._published, version, self._routes is not None)

    def check(self) -> None:
        """Raise if requests will never be answered."""
        if self._dispatch.failure:
            raise self._dispatch.failure
        if self._fixed:
            self._workers.check_progress(*self._limit, phase="generate")
        fleet = self._fleet
        if not fleet or not self.busy or self._dispatch.seats or fleet.restarting:
            self._deserted_since = None
            return
        if getattr(fleet.last_fault, "cause", None) and not fleet.replicas:
            raise RunError(f"{fleet.last_fault}\nNo replica is left. Mend the cause, then run again to resume.")
        since = self._deserted_since = self._deserted_since or time.monotonic()
        if time.monotonic() - since > self._config.runtime.replica_wait or fleet.surroundings.stopping():
            raise NoReplicas("no replica is left to sample")

    def arrive(self, replica: Replica) -> None:
        self._loop.call(self._seat, replica)

    def depart(self, replica: Replica, fault: Exception) -> None:
        self._loop.call(self._unseat, replica, fault)

    def _open_routes(self) -> WeightRoutes:
        first = self._workers.of("train")[0]
        (serving,) = self._workers.call([first], Serve(self._workers.launcher.outside_address), *self._limit)
        return WeightRoutes(serving.access, first.hello.result().node)

    def _seat(self, replica: Replica) -> None:
        seat = self._seats[replica] = Seat(
            replica, version=-1 if replica.serving and self._is_trained else self._version
        )
        replica.ranks[0].listeners[self._model] = partial(self._loop.call, self._hear, seat)
        self._dispatch.seats[seat] = None
        if seat.version >= 0 or not replica.serving:
            seat.send(Generate(seat.version, [], self._model))  # it is ready once it has reported its room
        self._route()

    def _unseat(self, replica: Replica, fault: Exception) -> None:
        if seat := self._seats.pop(replica, None):
            self._dispatch.lose(seat, fault)
            if self._routes:
                self._routes.forget(seat)
            self._route()
            self._compare_again()

    def _published(self, version: int, took_snapshot: bool) -> None:
        for replica in self._fixed:
            self._seats[replica].version = version
        if took_snapshot:
            self._snapshot = version
        self._route()

    def _route(self) -> None:
        if self._routes:
            self._routes.update(self._seats.values(), self._snapshot)
        self._dispatch.flush_soon()

    def _hear(self, seat: Seat, message: Progress | Prefetched) -> None:
        if seat.replica not in self._seats:
            return
        if isinstance(message, Prefetched):
            assert self._routes
            self._routes.prefetched(seat)
            self._route()
        elif seat.room is None and self._repeats:
            self._compare(seat, message)
        else:
            self._dispatch.take(seat, message)

    def _compare(self, seat: Seat, first: Progress) -> None:
        """A run that repeats exactly uses only the joiners that round as its own replicas do."""
        kind = seat.replica.serving and seat.replica.serving.device, first.room
        if not seat.replica.joined:
            self._own_kind = kind
            self._dispatch.take(seat, first)
            self._compare_again()
        elif kind == self._own_kind:
            self._dispatch.take(seat, first)
        elif self._own_kind is None and not all(replica.joined for replica in self._seats):
            self._uncompared.append((seat, first))
        else:
            assert self._fleet
            problem = "its GPU or its cache differs from the run's own, and with `max_lag: 0` a run repeats exactly"
            self._fleet.surroundings.report(f"{seat.replica} is left unused, since {problem}. Set `max_lag` to use it.")
            self._unseat(seat.replica, RunError(problem))

    def _compare_again(self) -> None:
        waiting, self._uncompared = self._uncompared, []
        for seat, progress in waiting:
            self._hear(seat, progress)
