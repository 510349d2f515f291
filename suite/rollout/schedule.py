"""Which requests run and which wait. A completion claims the cache that its longest outcome would need."""

from collections import deque
from dataclasses import dataclass

from suite.rollout.pending import PendingRequest


@dataclass(eq=False)
class Cohort:
    """Samples that start together and share their prompt's pages: all of a request's, if they fit the cache."""

    pending: PendingRequest
    samples: range
    prompt_pages: int
    sample_pages: int  # of each, its recurrent states included
    unfinished: int

    @property
    def claim(self) -> int:
        return self.prompt_pages + self.unfinished * self.sample_pages if self.unfinished else 0


class Schedule:
    """First come, first served."""

    def __init__(self, tokens: int, page: int, row_tokens: int = 0) -> None:
        """A completion's recurrent states take as much memory as `row_tokens` tokens."""
        self.page = page
        self.pages = tokens // page
        self.state_pages = -(-row_tokens // page)  # of each completion
        self.claimed = 0  # pages, by running and waiting cohorts
        self.admitted = 0  # pages, by running cohorts
        self._waiting: deque[Cohort] = deque()

    @property
    def room(self) -> int:
        return (self.pages - self.claimed) * self.page

    def add(self, pending: PendingRequest) -> None:
        request, count = pending.request, len(pending.request.seeds)
        prompt, each = (-(-tokens // self.page) for tokens in (len(request.prompt), request.max_tokens))
        each += self.state_pages
        together = max(1, (self.pages - prompt) // each)
        for first in range(0, count, together):
            samples = range(first, min(first + together, count))
            self._waiting.append(Cohort(pending, samples, prompt, each, len(samples)))
            self.claimed += self._waiting[-1].claim

    def admit(self) -> list[Cohort]:
        """One that the whole cache cannot hold runs alone."""
        cohorts = []
        while self._waiting and (not self.admitted or self.admitted + self._waiting[0].claim <= self.pages):
            cohorts.append(self._waiting.popleft())
            self.admitted += cohorts[-1].claim
        return cohorts

    def release(self, cohort: Cohort) -> None:
        """One of its samples has finished."""
        before = cohort.claim
        cohort.unfinished -= 1
        self.claimed -= before - cohort.claim
        self.admitted -= before - cohort.claim
