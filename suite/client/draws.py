"""Drawing one batch of prompts: sampling it, scoring it, and replacing the groups that a filter drops."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from suite.batch.groups import Array, Example
from suite.client.sampling import Generation, Sampling
from suite.common.metrics import Mean
from suite.data.dataset import Dataset
from suite.methods.method import Method

_filtering = threading.Lock()  # users' filters are called one at a time


class PromptBatch(NamedTuple):
    examples: list[Example]
    step: int  # the first that will train on it; with `partial_rollouts`, the first that may
    version: int  # of the oldest weights that may sample it
    stream: tuple[int, ...] | None = None  # picks a validation batch's random numbers
    part: tuple[int, ...] = ()  # tells apart those that start at the same step

    def stream_of(self, attempt: int) -> tuple[int, ...]:
        return self.stream or (0, self.step, attempt, *self.part)

    def random(self, seed: int, purpose: int) -> np.random.RandomState:
        """A generator that depends on the seed and the step alone."""
        return np.random.RandomState([seed, 2, self.step, purpose, *self.part])


@dataclass
class Draw:
    batch: PromptBatch
    generation: Generation
    first_rewards: Array | None = None  # before any group was replaced
    refused: list[int] = field(default_factory=list)  # the groups that `group_filter` dropped and nothing replaced

    @classmethod
    def joined(cls, batch: PromptBatch, groups: Sequence["Draw"]) -> "Draw":
        """Of single groups."""
        refused = [number for number, each in enumerate(groups) if each.refused]
        return cls(batch, Generation.joined([each.generation for each in groups]), refused=refused)


def scored(sampling: Sampling, batch: PromptBatch, generations: list[Generation]) -> list[Generation]:
    """With their rewards, unless they have them."""
    if generations[0].scored:
        return generations
    training = batch.stream is None
    steps_done = batch.step - 1 if training else batch.version  # validation's batches take no steps
    return sampling.score(generations, steps_done=steps_done, training=training)


@dataclass(frozen=True)
class Replacer:
    sampling: Sampling
    method: Method
    spare_rows: Dataset
    keep: Callable[[Array], bool] | None  # the recipe's filter
    attempts: int

    def __call__(self, draw: Draw) -> Draw:
        """The metrics stay those of the first draw, which no filter has biased."""
        batch, sampling = draw.batch, self.sampling
        (generation,) = scored(sampling, batch, [draw.generation])
        first_rewards = generation.rewards.copy()
        allowed, wanted = self._verdicts(generation, batch, generation)
        if "group_filter" in self.method.hooks:
            generation.metrics["filtered_share"] = Mean.of(~allowed)
        # A curriculum is not asked from this thread, and no row that it has not chosen may take a place.
        spare_rows = batch.examples if self.method.curriculum else self.spare_rows
        for attempt in range(1, self.attempts + 1):
            if wanted.all():
                break
            numbers = batch.random(sampling.config.seed, attempt).randint(len(spare_rows), size=len(batch.examples))
            others = [spare_rows[int(number)] for number in numbers]
            fresh = sampling.generate(["policy"] * len(others), others, batch.version, batch.stream_of(attempt))
            (fresh,) = scored(sampling, batch, [fresh])
            good = np.flatnonzero(self._verdicts(fresh, batch, generation)[1])
            for old, new in zip(np.flatnonzero(~wanted), good, strict=False):
                allowed[old] = wanted[old] = True
                generation.rollouts[old] = fresh.rollouts[new]
                generation.rewards[old] = fresh.rewards[new]
                for name, values in generation.by_name.items():
                    values[old] = fresh.by_name[name][new]
        return Draw(batch, generation, first_rewards, refused=np.flatnonzero(~allowed).tolist())

    def _verdicts(self, judged: Generation, batch: PromptBatch, logged: Generation) -> tuple[Array, Array]:
        """For each group: whether the user's `group_filter` allows it, and whether the recipe wants it too."""
        groups = zip(judged.rollouts, judged.rewards, strict=True)
        with _filtering:
            allowed = np.array(
                [self.method.keeps(each.example, own, batch.step, logged.metrics) for each, own in groups]
            )
            return allowed, allowed & [not self.keep or bool(self.keep(each)) for each in judged.rewards]
