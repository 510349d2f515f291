"""The keys and states of episodes that wait for a reply, so that the next turn reads only what is new."""

from collections.abc import Callable

import numpy as np

from suite.batch.groups import Array
from suite.models.architecture import Architecture
from suite.models.traced import TracedArchitecture
from suite.rollout.kv_cache import History
from suite.rollout.schedule import Cohort
from suite.rpc.messages import Request


class KeptTurns:
    def __init__(self, model: Architecture) -> None:
        rope_follows_length = isinstance(model, TracedArchitecture) and model.verdict.length_limit
        self._keeps = model.cache_shape.paged and not rope_follows_length
        self._turns: dict[tuple[int, int], tuple[Array, History]] = {}  # by key and sample, the oldest first
        self.nbytes = 0

    def keep(self, request: Request, sample: int, tokens: Array, copy: Callable[[], History]) -> None:
        """A completion has ended with these tokens, of which the last has not been read."""
        if self._keeps and request.is_turn:
            history = copy()
            self._turns[request.key, sample] = np.concatenate([request.prompt, tokens[:-1]]), history
            self.nbytes += history.nbytes

    def take(self, cohort: Cohort) -> History | None:
        """That of the turn which the cohort continues, if it goes on from there with text alone."""
        request = cohort.request
        if not request.after or request.after not in self._turns:
            return None
        tokens, history = self._turns.pop(request.after)
        self.nbytes -= history.nbytes
        old, new = np.split(request.prompt, [len(tokens)])
        continues = np.array_equal(old, tokens) and len(new) and new.min() >= 0
        return history if continues and not cohort.lengths.any() else None

    def trim(self, most_bytes: int) -> None:
        while self._turns and self.nbytes > most_bytes:
            self.nbytes -= self._turns.pop(next(iter(self._turns)))[1].nbytes
