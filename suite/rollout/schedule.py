"""Which requests run and which wait. A completion claims the cache that it uses, and a little more to grow into."""

from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np

from suite.batch.groups import Array
from suite.config.sampler_sizes import growth
from suite.rollout.pending import PendingRequest
from suite.rpc.messages import Request


@dataclass(eq=False)
class Cohort:
    """Samples that start together and share their prompt's pages: all of a request's, if they fit the cache."""

    pending: PendingRequest
    samples: list[int]

    @property
    def request(self) -> Request:
        return self.pending.request

    @property
    def drawn(self) -> list[Array]:
        """The tokens that each sample already has."""
        return [self.pending.drawn[sample].tokens for sample in self.samples]

    @property
    def lengths(self) -> Array:
        return np.array([len(tokens) for tokens in self.drawn])


class Schedule:
    """First come, first served."""

    def __init__(self, tokens: int, page: int, row_tokens: int = 0) -> None:
        """A completion's recurrent states take as much memory as `row_tokens` tokens."""
        self.page = page
        self.pages = tokens // page
        self.state_pages = -(-row_tokens // page)  # of each completion
        self.waiting_pages = 0  # that the waiting cohorts will claim
        self._waiting: deque[tuple[Cohort, int]] = deque()  # each with its claim

    def pages_for(self, lengths: Array | int) -> int:
        return int(np.sum(-(-lengths // self.page)))

    def pages_at_start(self, cohort: Cohort) -> int:
        return self.pages_for(len(cohort.request.prompt)) + self.pages_for(cohort.lengths)

    def claim(self, lengths: Array, limits: Array) -> int:
        """The pages of completions that have so many tokens, and may reach these limits."""
        ahead = np.array([growth(limit) for limit in limits.tolist()], np.int64)
        return self.pages_for(np.minimum(lengths + ahead, limits)) + len(lengths) * self.state_pages

    def add(self, pending: PendingRequest) -> None:
        self._wait(Cohort(pending, sorted(pending.unfinished)), first=False)

    def put_back(self, pending: PendingRequest, sample: int) -> None:
        """A sample that had to make room is the first to go on."""
        siblings = self._next().samples if self._waiting and self._waiting[0][0].pending is pending else []
        self._wait(Cohort(pending, [sample, *siblings]), first=True)

    def withdraw(self, keys: Collection[int]) -> list[Cohort]:
        cohorts = [self._next() for _ in range(len(self._waiting))]
        for cohort in cohorts:
            if cohort.request.key not in keys:
                self._wait(cohort, first=False)
        return [cohort for cohort in cohorts if cohort.request.key in keys]

    def admit(self, running_pages: Callable[[], int]) -> list[Cohort]:
        """A cohort that the whole cache cannot hold runs in parts, and a single sample runs beyond the limit."""
        cohorts: list[Cohort] = []
        claimed = running_pages() if self._waiting else 0
        while self._waiting and claimed + self._waiting[0][1] <= self.pages:
            claimed += self._waiting[0][1]
            cohorts.append(self._next())
        if claimed or not self._waiting:
            return cohorts
        whole = self._next()
        parts = (Cohort(whole.pending, whole.samples[:count]) for count in range(len(whole.samples), 0, -1))
        part = next(part for part in parts if len(part.samples) == 1 or self._claim_of(part) <= self.pages)
        if rest := whole.samples[len(part.samples) :]:
            self._wait(Cohort(whole.pending, rest), first=True)
        return [part]

    def _claim_of(self, cohort: Cohort) -> int:
        limits = np.full(len(cohort.samples), cohort.request.max_tokens)
        return self.pages_for(len(cohort.request.prompt)) + self.claim(cohort.lengths, limits)

    def _wait(self, cohort: Cohort, first: bool) -> None:
        claim = self._claim_of(cohort)
        self.waiting_pages += claim
        self._waiting.insert(0 if first else len(self._waiting), (cohort, claim))

    def _next(self) -> Cohort:
        cohort, claim = self._waiting.popleft()
        self.waiting_pages -= claim
        return cohort
