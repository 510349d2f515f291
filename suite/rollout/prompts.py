"""Prompts as one pass of a network takes them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from suite.batch.groups import Array, Branch, Group, Image
from suite.batch.microbatch import Microbatch, lay_out
from suite.rollout.schedule import Cohort
from suite.rpc.messages import Request


def shown_images(requests: Sequence[Request]) -> Iterator[Image]:
    return (image for request in requests for image in request.images if image.mark in request.prompt)


def lay_out_prompts(requests: Sequence[Request]) -> Microbatch:
    nothing = np.zeros(0, np.int32)
    return lay_out([Group(nothing, [Branch(each.prompt, nothing)], images=each.images) for each in requests], "last")


@dataclass(frozen=True)
class Prompts:
    batch: Microbatch  # a segment for each
    samples: Array  # how many completions each starts
    longest: Array  # the length that each one's sequences may reach

    @classmethod
    def of(cls, cohorts: Sequence[Cohort]) -> "Prompts":
        requests = [cohort.pending.request for cohort in cohorts]
        return cls(
            batch=lay_out_prompts(requests),
            samples=np.array([len(cohort.samples) for cohort in cohorts]),
            longest=np.array([len(request.prompt) + request.max_tokens for request in requests]),
        )

    @property
    def lengths(self) -> Array:
        return np.diff(self.batch.query_bounds).astype(np.int64)

    @property
    def shifts(self) -> Array | int:
        """Under M-RoPE an image takes fewer positions than tokens: what each completion's positions gain by that."""
        images = self.batch.images
        if images is None or images.positions is None:
            return 0
        return images.positions[:, self.batch.reads].max(0) + 1 - self.lengths

    @property
    def of_rows(self) -> Array:
        """The number of each completion's prompt."""
        return np.arange(len(self.samples)).repeat(self.samples)
