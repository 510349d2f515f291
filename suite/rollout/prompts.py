"""Prompts as one pass of a network takes them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from suite.batch.groups import Array, Branch, Group
from suite.batch.microbatch import Microbatch, lay_out
from suite.rollout.schedule import Cohort


@dataclass(frozen=True)
class Prompts:
    batch: Microbatch  # a segment for each
    samples: Array  # how many completions each starts
    longest: Array  # the length that each one's sequences may reach

    @classmethod
    def of(cls, cohorts: Sequence[Cohort]) -> "Prompts":
        requests = [cohort.pending.request for cohort in cohorts]
        nothing = np.zeros(0, np.int32)
        return cls(
            batch=lay_out([Group(nothing, [Branch(request.prompt, nothing)]) for request in requests], "last"),
            samples=np.array([len(cohort.samples) for cohort in cohorts]),
            longest=np.array([len(request.prompt) + request.max_tokens for request in requests]),
        )

    @property
    def lengths(self) -> Array:
        return np.diff(self.batch.query_bounds).astype(np.int64)

    @property
    def of_rows(self) -> Array:
        """The number of each completion's prompt."""
        return np.arange(len(self.samples)).repeat(self.samples)
