"""One queue of requests, and the replicas that take from it. All of it runs on the event loop."""

import asyncio
import collections
import heapq
import itertools
from collections.abc import Callable, Iterator

from suite.client.jobs import Bundle, Job, Place, Seat, request_for
from suite.common.errors import ConfigError, RunError
from suite.rpc.messages import Generate, Progress

_MOST_LOSSES, _MOST_ERRORS = 5, 2  # of replicas under one request


class Dispatch:
    """With `shares`, each batch is cut into so many, and a share runs alone on one replica, from its start to its end.

    Its rounding is then the same whichever replica takes it, and however often one is lost.
    """

    def __init__(self, model: str, shares: int | None) -> None:
        self._model, self._shares = model, shares
        self.seats: dict[Seat, None] = {}  # in the order of their arrival
        self._unfinished: set[Job] = set()
        self.failure: RunError | None = None
        self._new: list[Job] = []
        self._queue: collections.deque[Bundle] = collections.deque()
        self._waiting_shares: collections.deque[list[Bundle]] = collections.deque()
        self._holding: dict[Seat, None] = {}
        self._with_room: dict[Seat, None] = {}  # so that dealing need not look at all the others
        self._keys = itertools.count()
        self._is_due = False

    @property
    def busy(self) -> bool:
        return bool(self._unfinished)

    def submit(self, job: Job) -> Job:
        self._unfinished.add(job)
        self._new.append(job)
        self.flush_soon()
        return job

    def stop(self, job: Job) -> None:
        """Have it end with the tokens that it has."""
        if not (job.done or job.stopping):
            job.stopping = True
            if job.running:
                job.running.seat.send(Generate(job.running.seat.version, [], self._model, pause=[job.running.key]))

    def take(self, seat: Seat, progress: Progress) -> None:
        seat.unreported -= progress.received - seat.received
        seat.room, seat.received, seat.loaded = progress.room, progress.received, progress.version
        for key, tokens in progress.drafts.items():
            job = seat.sent[key][0][0]
            job.draft = tokens
            job.changed.set()
        paused = []
        for sampled in progress.results:
            jobs, claim = seat.sent[sampled.key]
            for job in jobs.values():
                if job.prompt_experts is None:
                    job.prompt_experts = sampled.prompt_experts
            for sample, completion in zip(sampled.samples, sampled.completions, strict=True):
                job = jobs.pop(sample)
                job.extend(completion, progress.version)
                job.running = None
                if completion.paused and not job.stopping:
                    job.home, job.version = None, max(job.version, seat.version)
                    paused.append(job)
                else:
                    job.home, seat.replica.has_worked = Place(seat, sampled.key, sample), True
                    self._end(job)
            if not jobs:
                del seat.sent[sampled.key]
                seat.load -= claim
        self._with_room[seat] = None
        self._queue.extendleft(reversed(list(_bundles(paused))))
        self.flush_soon()

    def lose(self, seat: Seat, fault: Exception) -> None:
        """Its requests go back to the head of the queue."""
        del self.seats[seat]
        self._holding.pop(seat, None)
        self._with_room.pop(seat, None)
        lost = [job for jobs, _ in seat.sent.values() for job in jobs.values()]
        for job in lost:
            job.running, job.home = None, None
        if not seat.replica.joined and seat.loaded >= seat.version:  # or else they waited behind its weights
            self._blame(lost, fault)
        if not self._shares:
            self._queue.extendleft(reversed([*_bundles(lost), *seat.held]))
        elif lost or seat.held:
            self._waiting_shares.appendleft([[job.unless_done() for job in bundle] for bundle in seat.share])
        self.flush_soon()

    def flush_soon(self) -> None:
        """After all that is due in this turn of the loop, so that a replica gets it in one command."""
        if not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_soon(self._flush)

    def _blame(self, jobs: list[Job], fault: Exception) -> None:
        is_error = isinstance(fault, ConfigError) or bool(getattr(fault, "cause", None))
        for job in jobs:
            job.losses += 1
            job.errors += is_error
        if any(job.losses >= _MOST_LOSSES or job.errors >= _MOST_ERRORS for job in jobs):
            advice = getattr(fault, "advice", "") or "Mend the cause, then run again to resume."
            self.failure = RunError(f"{fault}\nThe same request has now ended several replicas. {advice}")

    def _flush(self) -> None:
        self._is_due = False
        new, self._new = list(_bundles(self._new)), []
        if self._shares:
            self._deal_shares(new, self._shares)
        else:
            self._deal(new)
        for seat in list(self._holding):
            self._send(seat)

    def _deal_shares(self, new: list[Bundle], count: int) -> None:
        shares: list[list[Bundle]] = [[] for _ in range(count)]
        loads = [(0, number) for number in range(count)]
        for bundle in _spread(new, lambda: count):
            load, number = loads[0]
            shares[number].append(bundle)
            heapq.heapreplace(loads, (load + request_for(bundle).cache_tokens, number))
        self._waiting_shares += filter(None, shares)
        for seat in self.seats if self._waiting_shares else ():
            if seat.is_idle and self._waiting_shares:
                seat.share = self._waiting_shares.popleft()
                for bundle in seat.share:
                    self._hold(seat, bundle)

    def _deal(self, new: list[Bundle]) -> None:
        """A turn goes to the replica that has the one before. Others go to the least loaded that has any room."""
        homeless = []
        for bundle in new:
            if (home := bundle[0].home) and home.seat in self.seats:
                self._hold(home.seat, bundle)
            else:
                homeless.append(bundle)
        self._queue += _spread(homeless, lambda: sum(seat.is_idle for seat in self.seats))
        if not self._queue:
            return
        self._with_room = {seat: None for seat in self._with_room if seat.has_room}
        free = [(seat.load, order, seat) for order, seat in enumerate(self._with_room)]
        heapq.heapify(free)
        while self._queue and free:
            _, order, seat = heapq.heappop(free)
            self._hold(seat, self._queue.popleft())
            if seat.has_room:
                heapq.heappush(free, (seat.load, order, seat))

    def _hold(self, seat: Seat, bundle: Bundle) -> None:
        seat.deal(bundle)
        self._holding[seat] = None

    def _send(self, seat: Seat) -> None:
        """Those that its weights are new enough for."""
        requests, stopped, held, seat.held = [], [], seat.held, []
        for bundle in held:
            if bundle[0].version > seat.version:
                seat.held.append(bundle)
                continue
            request = request_for(bundle, next(self._keys))
            requests.append(request)
            seat.sent[request.key] = dict(enumerate(bundle)), request.cache_tokens
            for sample, job in enumerate(bundle):
                job.running = Place(seat, request.key, sample)
            stopped += [request.key] if any(job.stopping for job in bundle) else []
        if requests:
            seat.send(Generate(seat.version, requests, self._model, pause=stopped))
        if not seat.held:
            del self._holding[seat]

    def _end(self, job: Job) -> None:
        self._unfinished.discard(job)
        job.end()


def _bundles(jobs: list[Job]) -> Iterator[Bundle]:
    return (list(alike) for _, alike in itertools.groupby(jobs, lambda job: job.likeness))


def _spread(bundles: list[Bundle], count_idle: Callable[[], int]) -> list[Bundle]:
    """Completions of one prompt stay together, to have it read once, unless replicas would be left idle."""
    if all(len(bundle) == 1 for bundle in bundles):
        return bundles
    parts = max(1, count_idle() // len(bundles))
    cuts = ((bundle, -(-len(bundle) // parts)) for bundle in bundles)
    return [bundle[start : start + size] for bundle, size in cuts for start in range(0, len(bundle), size)]
