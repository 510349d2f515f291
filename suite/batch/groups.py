"""The unit of all training data: sequences that share a prefix."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

Array = np.ndarray[Any, Any]

# What a recipe needs from a row.
RowKind = Literal[
    "prompt", "chat", "text", "pair", "reward_pair", "verdict", "embedding", "reranker", "generative_reranker"
]


class Image(Struct, frozen=True):
    """A reference to an image, as one model's processor sees it. Only workers read its pixels.

    Among a sequence's tokens, `mark` stands wherever the tower's output goes. So equal tokens mean equal images.
    """

    path: str  # absolute
    digest: str  # the SHA-256 of the file, in hexadecimal
    size: tuple[int, int]  # the width and height at which the processor is given it
    tokens: int  # how often its mark stands in a sequence that shows it once
    patches: int  # the tokens that the tower computes
    grid: tuple[int, int] | None = None  # the rows and columns of its tokens, for a model with M-RoPE

    @property
    def mark(self) -> int:
        """A negative int32."""
        return -1 - int(self.digest[:8], 16) // 2

    @property
    def identity(self) -> tuple[str, tuple[int, int]]:
        """Copies of a file have the same."""
        return self.digest, self.size


class Branch(Struct, frozen=True):
    """The tokens of one sequence after its group's prefix.

    `scored[i]` says that `tokens[i]` is a target, predicted from all that precedes it. Nothing is
    shifted here: `suite.batch.microbatch` alone does that. A sequence's first token cannot be scored.

    With `forks` it is a tree of sequences that count as one, as when an agent rewrites its history. Each fork is the
    index of a token, which is not scored, and that of the earlier one that it follows; -1 for the prefix's end.
    """

    tokens: Array  # int32
    scored: Array  # bool, as long as tokens
    experts: Array | None = None  # [len(tokens) - 1, layers, top_k]: the routing to replay
    forks: tuple[tuple[int, int], ...] = ()

    def paths(self) -> list[Array]:
        """For the first sequence and each fork's: the indices of its tokens, after the prefix."""
        starts = [0, *(start for start, _ in self.forks), len(self.tokens)]
        paths = [np.arange(starts[1])]
        for (start, parent), stop in zip(self.forks, starts[2:], strict=True):
            before = next((path[path <= parent] for path in paths if parent in path), paths[0][:0])
            paths.append(np.concatenate([before, np.arange(start, stop)]))
        return paths


class Group(Struct, frozen=True):
    """Sequences that start with the same unscored prefix, which the model then computes once."""

    prefix: Array  # int32; may be empty
    branches: list[Branch]
    experts: Array | None = None  # [len(prefix), layers, top_k]
    whole_sequences: bool = False  # each one is computed in full, and shares nothing even with another group
    images: tuple[Image, ...] = ()  # all whose marks stand among its tokens, in the order in which they are shown
    teacher: str | None = None  # of several, the one that its row names, by its part in the run

    def within_sharing_limit(self, limit: int | None) -> "Group":
        """Itself, or `unshared` if one of its sequences is longer than `limit`."""
        if limit is None or all(len(self.prefix) + len(branch.tokens) <= limit for branch in self.branches):
            return self
        return self.unshared()

    def unshared(self) -> "Group":
        """The same sequences, for a model in which a prefix cannot be computed once for all that follow it."""
        if self.whole_sequences:
            return self
        experts = None if self.experts is None else self.experts[:0]
        branches = list(map(self._whole, self.branches))
        return replace(self, prefix=self.prefix[:0], branches=branches, experts=experts, whole_sequences=True)

    def _whole(self, branch: Branch) -> Branch:
        shared = len(self.prefix)
        paths = [np.concatenate([np.arange(shared), shared + path]) for path in branch.paths()]
        order = np.concatenate(paths)
        is_first = np.zeros(len(order), bool)  # a token that several paths hold is scored in its own alone
        is_first[np.unique(order, return_index=True)[1]] = True
        experts = None
        if self.experts is not None and branch.experts is not None:
            experts = np.concatenate([self.experts, branch.experts])
            experts = np.concatenate([experts, experts[-1:]])[order]  # the last token is computed too
        return Branch(
            tokens=np.concatenate([self.prefix, branch.tokens])[order],
            scored=np.pad(branch.scored, (shared, 0))[order] & is_first,
            experts=experts,
            forks=tuple((int(start), -1) for start in np.cumsum(list(map(len, paths[:-1])))),
        )


class Example(Struct, frozen=True):
    """One tokenised row of a data set."""

    source: str  # "file:line", for messages
    group: Group
    labels: list[float] = []
    prompt: str | list[dict[str, Any]] | None = None  # as reward functions see it
    columns: dict[str, Any] = {}  # the row's other columns, for reward functions


def branches(groups: Sequence[Group]) -> list[Branch]:
    """Every sequence of a batch, in the order that targets and outputs use."""
    return [branch for group in groups for branch in group.branches]


def per_sequence(groups: Sequence[Group], values: Sequence[float]) -> list[float]:
    """Repeat each group's value for its sequences."""
    return [value for group, value in zip(groups, values, strict=True) for _ in group.branches]


def text_numbers(groups: Sequence[Group]) -> Array:
    """A number per sequence, which equal ones share. The groups have no prefixes."""
    numbers: dict[bytes, int] = {}
    return np.array([numbers.setdefault(branch.tokens.tobytes(), len(numbers)) for branch in branches(groups)])


def scored_tokens(groups: Sequence[Group]) -> int:
    return sum(int(branch.scored.sum()) for branch in branches(groups))
