"""What a run's verbs give a recipe to train on.

A *group* is the sequences that share a prompt. Whatever has an entry per sequence is in the order of the groups, and
whatever has a value per token covers the scored tokens only.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike

from suite.batch.groups import Array, Example, Group, branches
from suite.client.models import TeacherStates
from suite.common.errors import RunError
from suite.methods.rows import Row, row_of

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
    def rows(self) -> list[Row]:
        """Each row's other columns."""
        return list(map(row_of, self.examples))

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
    rewards_by_name: dict[str, Array]  # likewise: each reward, before its weight
    lengths: Array  # [prompts, completions]: the tokens that the policy wrote
    truncated: Array  # [prompts, completions]: whether it was cut off
    completions: list[list[str]]  # each prompt's texts
    sampler_logprobs: list[Array]  # per token
    teacher_logprobs: list[Array] | None  # per token, if the run has a `teacher_model`
    minibatches: list[Minibatch]  # one for each step that is to train on them
    sampler_versions: list[Array] = field(default_factory=list)  # per token: the steps that its weights had taken

    @property
    def rows(self) -> list[Row]:
        """Each prompt's columns, and `prompt`."""
        return list(map(row_of, self.examples))

    def per_token(self, values: Array | Sequence[ArrayLike]) -> list[Array]:
        """For each completion's scored tokens. `values` has a number, or one per token, for each completion."""
        entries = values.flat if isinstance(values, np.ndarray) else values
        pairs = zip(branches(self.groups), entries, strict=True)
        return [np.full(size, value) if (size := each.scored.sum()) else np.zeros(0) for each, value in pairs]

    def select(self, chosen: ArrayLike) -> list[Group]:
        """The groups with only the completions that are true in [prompts, completions], and without empty ones."""
        flags = np.asarray(chosen)
        if flags.shape != self.rewards.shape or flags.dtype != bool:
            raise RunError(f"`select` got {flags.dtype} {flags.shape}. Give it true or false for {self.rewards.shape}.")
        groups = []
        for group, row in zip(self.groups, flags, strict=True):
            if kept := [each for each, flag in zip(group.branches, row, strict=True) if flag and each.scored.any()]:
                groups.append(replace(group, branches=kept))
        return groups


@dataclass(frozen=True)
class Answers:
    """One step's conversations, which the teacher has read."""

    author: Author
    groups: list[Group]
    teacher_states: TeacherStates  # the targets of a loss that reads the divergence from the teacher
