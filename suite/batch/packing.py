"""Cutting a step's groups into microbatches.

Invariants: every branch is in exactly one microbatch; all ranks get the same number of microbatches;
a microbatch exceeds the limits only when it holds a single slice that cannot be split.
"""

import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from suite.batch.groups import Group, scored_tokens
from suite.models.architecture import Architecture
from suite.models.traced import TracedArchitecture


@dataclass(frozen=True)
class TokenCosts:
    """In units of one token's matrix products in the layers."""

    key: float = 0.0  # of each key that a token attends to
    output: float = 0.0  # of the head, at a scored token
    patch: float = 0.0  # of the tower, for each of an image's patches
    sharing_limit: int | None = None  # a longer sequence pays for its prefix itself

    @classmethod
    def of(cls, model: Architecture) -> "TokenCosts":
        layers = model.layer_work
        token = sum(layer.products + layer.scanning for layer in layers)
        return cls(
            key=sum(attention.per_key for layer in layers for attention in layer.attention) / token,
            output=model.vocab * model.hidden / token,
            patch=model.tower.parameters / token if model.tower else 0.0,
            sharing_limit=model.verdict.sharing_limit if isinstance(model, TracedArchitecture) else None,
        )


@dataclass(frozen=True)
class PackingLimits:
    tokens: int
    sequences: int | None = None  # counts groups where they stay whole
    ranks: int = 1
    multiple: int = 1  # of each rank's number of microbatches
    whole_groups: bool = False  # the loss compares a group's branches, so they must stay together
    costs: TokenCosts = field(default_factory=TokenCosts)  # what is balanced


@dataclass(frozen=True)
class GroupSlice:
    """Consecutive branches of one group, with their own copy of its prefix."""

    group: Group
    first: int  # the place of its first branch among all the batch's branches

    @property
    def tokens(self) -> int:
        return len(self.group.prefix) + sum(len(branch.tokens) for branch in self.group.branches)

    @property
    def places(self) -> range:
        return range(self.first, self.first + len(self.group.branches))

    def cost(self, costs: TokenCosts) -> float:
        prefix, branches = len(self.group.prefix), self.group.branches
        keys = prefix**2 / 2 + sum(len(branch.tokens) * (prefix + len(branch.tokens) / 2) for branch in branches)
        patches = sum(image.patches for image in set(self.group.images))
        return self.tokens + costs.key * keys + costs.output * scored_tokens([self.group]) + costs.patch * patches

    def cut(self, start: int, stop: int) -> "GroupSlice":
        return GroupSlice(replace(self.group, branches=self.group.branches[start:stop]), self.first + start)


def whole_slices(groups: Sequence[Group]) -> list[GroupSlice]:
    firsts = itertools.accumulate((len(group.branches) for group in groups), initial=0)
    return [GroupSlice(group, first) for group, first in zip(groups, firsts, strict=False)]


def pack(wholes: Sequence[GroupSlice], limits: PackingLimits) -> list[list[list[GroupSlice]]]:
    """For each rank, its microbatches. One may be empty where there are too few sequences to go round."""
    wholes = [GroupSlice(whole.group.within_sharing_limit(limits.costs.sharing_limit), whole.first) for whole in wholes]
    slices = [part for whole in wholes for part in ([whole] if limits.whole_groups else _fitted(whole, limits))]
    if not limits.whole_groups:
        _feed_every_rank(slices, limits.ranks)

    unit = limits.ranks * limits.multiple
    tokens = sum(min(part.tokens, limits.tokens) for part in slices)
    count = max(1, math.ceil(tokens / (limits.tokens * unit)))
    weighed = sorted(((part.cost(limits.costs), part) for part in slices), key=lambda pair: -pair[0])
    while (drafts := _balance(weighed, count * unit, limits)) is None:
        count += max(1, count // 16)
    return _deal(drafts, limits.ranks)


@dataclass
class _Draft:
    """A microbatch that is being filled."""

    cost: float = 0.0
    tokens: int = 0
    sequences: int = 0
    slices: list[GroupSlice] = field(default_factory=list)


def _deal(drafts: list[_Draft], ranks: int) -> list[list[list[GroupSlice]]]:
    """In each round, the rank with the least work so far takes the costliest microbatch."""
    drafts = sorted(drafts, key=lambda draft: -draft.cost)
    dealt: list[list[list[GroupSlice]]] = [[] for _ in range(ranks)]
    work = [0.0] * ranks
    for start in range(0, len(drafts), ranks):
        for rank, draft in zip(sorted(range(ranks), key=work.__getitem__), drafts[start : start + ranks], strict=True):
            dealt[rank].append(draft.slices)
            work[rank] += draft.cost
    return dealt


def _fitted(whole: GroupSlice, limits: PackingLimits) -> Iterator[GroupSlice]:
    start, used = 0, len(whole.group.prefix)
    for index, branch in enumerate(whole.group.branches):
        if index > start and (used + len(branch.tokens) > limits.tokens or index - start == limits.sequences):
            yield whole.cut(start, index)
            start, used = index, len(whole.group.prefix)
        used += len(branch.tokens)
    if whole.group.branches:
        yield whole.cut(start, len(whole.group.branches))


def _feed_every_rank(slices: list[GroupSlice], ranks: int) -> None:
    """Repeating a prefix costs less than an idle rank."""
    while len(slices) < ranks and (wide := [i for i, part in enumerate(slices) if len(part.places) > 1]):
        largest = slices.pop(max(wide, key=lambda index: slices[index].tokens))
        size = len(largest.places)
        slices += [largest.cut(0, size // 2), largest.cut(size // 2, size)]


def _balance(weighed: list[tuple[float, GroupSlice]], count: int, limits: PackingLimits) -> list[_Draft] | None:
    """Put the costliest slice left into the cheapest microbatch that has room. None if `count` is too few."""
    drafts = [_Draft() for _ in range(count)]
    cheapest = [(0.0, index) for index in range(count)]
    for cost, part in weighed:
        tokens = part.tokens
        sequences = 1 if limits.whole_groups else len(part.places)
        passed = []
        while cheapest:
            entry = heapq.heappop(cheapest)
            draft = drafts[entry[1]]
            has_room = not limits.sequences or draft.sequences + sequences <= limits.sequences
            if not draft.slices or (has_room and draft.tokens + tokens <= limits.tokens):
                break
            passed.append(entry)
        else:
            return None
        draft.cost += cost
        draft.tokens += tokens
        draft.sequences += sequences
        draft.slices.append(part)
        if draft.sequences != limits.sequences:
            passed.append((draft.cost, entry[1]))
        for entry in passed:
            heapq.heappush(cheapest, entry)
    return drafts
