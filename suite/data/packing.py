"""Cutting a step's groups into microbatches.

Invariants: every branch is in exactly one microbatch; all ranks get the same number of microbatches;
a microbatch exceeds the limits only when it holds a single bundle that cannot be split.
"""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from suite.data.batch import Group


@dataclass(frozen=True)
class Limits:
    tokens: int
    sequences: int | None = None  # counts groups where they stay whole
    ranks: int = 1
    multiple: int = 1  # of each rank's number of microbatches
    whole_groups: bool = False  # the loss compares a group's branches, so they must stay together


@dataclass(frozen=True)
class Bundle:
    """Consecutive branches of one group, with their own copy of its prefix."""

    group: Group
    first: int  # the place of its first branch among all the batch's branches

    @property
    def tokens(self) -> int:
        return len(self.group.prefix) + sum(len(branch.tokens) for branch in self.group.branches)

    @property
    def places(self) -> range:
        return range(self.first, self.first + len(self.group.branches))

    def cut(self, start: int, stop: int) -> "Bundle":
        group = self.group
        return Bundle(Group(group.prefix, group.branches[start:stop], group.experts), self.first + start)


def pack(groups: Sequence[Group], limits: Limits) -> list[list[list[Bundle]]]:
    """For each rank, its microbatches. One may be empty where there are too few sequences to go round."""
    bundles: list[Bundle] = []
    first = 0
    for group in groups:
        whole = Bundle(group, first)
        bundles += [whole] if limits.whole_groups else _fitted(whole, limits)
        first += len(group.branches)
    if not limits.whole_groups:
        _feed_every_rank(bundles, limits.ranks)

    unit = limits.ranks * limits.multiple
    count = max(1, -(-sum(min(bundle.tokens, limits.tokens) for bundle in bundles) // (limits.tokens * unit)))
    while (bins := _balance(bundles, count * unit, limits)) is None:
        count += max(1, count // 16)
    bins.sort(key=lambda held: sum([bundle.tokens for bundle in held]), reverse=True)
    rounds = [bins[start : start + limits.ranks] for start in range(0, len(bins), limits.ranks)]
    for reverse in rounds[1::2]:  # deal back and forth, so that no rank always gets the heaviest
        reverse.reverse()
    return [[dealt[rank] for dealt in rounds] for rank in range(limits.ranks)]


def _fitted(whole: Bundle, limits: Limits) -> Iterator[Bundle]:
    start, used = 0, len(whole.group.prefix)
    for index, branch in enumerate(whole.group.branches):
        if index > start and (used + len(branch.tokens) > limits.tokens or index - start == limits.sequences):
            yield whole.cut(start, index)
            start, used = index, len(whole.group.prefix)
        used += len(branch.tokens)
    if whole.group.branches:
        yield whole.cut(start, len(whole.group.branches))


def _feed_every_rank(bundles: list[Bundle], ranks: int) -> None:
    """Repeating a prefix costs less than an idle rank."""
    while len(bundles) < ranks and (wide := [i for i, bundle in enumerate(bundles) if len(bundle.places) > 1]):
        largest = bundles.pop(max(wide, key=lambda index: bundles[index].tokens))
        size = len(largest.places)
        bundles += [largest.cut(0, size // 2), largest.cut(size // 2, size)]


def _balance(bundles: list[Bundle], count: int, limits: Limits) -> list[list[Bundle]] | None:
    """Put the longest bundle left into the lightest bin with a free seat. None if the bins are too few."""
    bins: list[list[Bundle]] = [[] for _ in range(count)]
    lightest = [(0, 0, index) for index in range(count)]  # tokens, seats taken, bin
    for bundle in sorted(bundles, key=lambda bundle: -bundle.tokens):
        seats = 1 if limits.whole_groups else len(bundle.places)
        passed = []
        while lightest and limits.sequences and lightest[0][1] + seats > limits.sequences:
            passed.append(heapq.heappop(lightest))
        if not lightest or (lightest[0][1] and lightest[0][0] + bundle.tokens > limits.tokens):
            return None
        tokens, taken, index = heapq.heappop(lightest)
        bins[index].append(bundle)
        for entry in (*passed, (tokens + bundle.tokens, taken + seats, index)):
            if entry[1] != limits.sequences:
                heapq.heappush(lightest, entry)
    return bins
