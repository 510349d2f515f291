"""What a run's verbs give a recipe to train on.

A *group* is the sequences that share a prompt. Whatever has an entry per sequence is in the order of the groups, and
whatever has a value per token covers the scored tokens only.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from suite.batch.groups import Array, Example, Group, branches
from suite.client.models import TeacherStates

Author = Literal["policy", "teacher", "rows"]


@dataclass(frozen=True)
class Batch:
    """One step's rows."""

    examples: list[Example]

    def __len__(self) -> int:
        return len(self.examples)

    @property
    def groups(self) -> list[Group]:
        """Each row's tokens."""
        return [example.group for example in self.examples]

    @property
    def labels(self) -> list[float]:
        """All the rows' labels: one per document for a reranker's rows, and otherwise one per row."""
        return [label for example in self.examples for label in example.labels]


@dataclass(frozen=True)
class Minibatch:
    """One step's share of samples."""

    groups: list[Group]
    completions: slice  # its place among all the samples' completions, for `Targets.select`


@dataclass(frozen=True)
class Samples:
    """The policy's completions of a batch of prompts, with their rewards."""

    examples: list[Example]  # the prompts' rows
    groups: list[Group]  # each prompt's completions; a masked one has no scored tokens
    rewards: Array  # [prompts, completions]: the weighted sum of all rewards; NaN where unscored
    sampler_logprobs: list[Array]  # per token
    teacher_logprobs: list[Array] | None  # per token, if the run has a `teacher_model`
    minibatches: list[Minibatch]  # one for each step that is to train on them

    def per_token(self, values: Array) -> list[Array]:
        """Repeat each completion's value for its scored tokens. `values` is [prompts, completions]."""
        pairs = zip(branches(self.groups), values.flat, strict=True)
        return [np.full(completion.scored.sum(), value) for completion, value in pairs]


@dataclass(frozen=True)
class Answers:
    """One step's conversations, which the teacher has read."""

    author: Author
    groups: list[Group]
    teacher_states: TeacherStates  # the targets of a loss that reads the divergence from the teacher
