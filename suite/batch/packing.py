"""Cutting a step's groups into microbatches.

Invariants: every branch is in exactly one microbatch; all ranks get the same number of microbatches;
a microbatch exceeds the limits only when it holds a single bundle that cannot be split.
"""

import heapq
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from suite.batch.groups import Group, scored_tokens
from suite.models.architecture import Architecture


@dataclass(frozen=True)
class Costs:
    """In units of one token's matrix products in the layers."""

    key: float = 0.0  # of each key that a token attends to
    output: float = 0.0  # of the head, at a scored token

    @classmethod
    def of(cls, model: Architecture) -> "Costs":
        experts = 3 * model.top_k * model.hidden * model.ffn if model.experts else 0
        layer = experts + sum(outputs * inputs for outputs, inputs in model.projections(0).values())
        return cls(2 * model.heads * model.head_dim / layer, model.vocab * model.hidden / (model.layers * layer))


@dataclass(frozen=True)
class Limits:
    tokens: int
    sequences: int | None = None  # counts groups where they stay whole
    ranks: int = 1
    multiple: int = 1  # of each rank's number of microbatches
    whole_groups: bool = False  # the loss compares a group's branches, so they must stay together
    costs: Costs = field(default_factory=Costs)  # what is balanced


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

    def cost(self, costs: Costs) -> float:
        prefix, branches = len(self.group.prefix), self.group.branches
        keys = prefix**2 / 2 + sum(len(branch.tokens) * (prefix + len(branch.tokens) / 2) for branch in branches)
        return self.tokens + costs.key * keys + costs.output * scored_tokens([self.group])

    def cut(self, start: int, stop: int) -> "Bundle":
        group = self.group
        return Bundle(Group(group.prefix, group.branches[start:stop], group.experts), self.first + start)


def whole_bundles(groups: Sequence[Group]) -> list[Bundle]:
    firsts = itertools.accumulate((len(group.branches) for group in groups), initial=0)
    return [Bundle(group, first) for group, first in zip(groups, firsts, strict=False)]


def pack(wholes: Sequence[Bundle], limits: Limits) -> list[list[list[Bundle]]]:
    """For each rank, its microbatches. One may be empty where there are too few sequences to go round."""
    bundles = [part for whole in wholes for part in ([whole] if limits.whole_groups else _fitted(whole, limits))]
    if not limits.whole_groups:
        _feed_every_rank(bundles, limits.ranks)

    unit = limits.ranks * limits.multiple
    count = max(1, -(-sum(min(bundle.tokens, limits.tokens) for bundle in bundles) // (limits.tokens * unit)))
    weighed = sorted(((bundle.cost(limits.costs), bundle) for bundle in bundles), key=lambda pair: -pair[0])
    while (bins := _balance(weighed, count * unit, limits)) is None:
        count += max(1, count // 16)
    return _deal(bins, limits.ranks)


@dataclass
class _Bin:
    cost: float = 0.0
    tokens: int = 0
    seats: int = 0
    bundles: list[Bundle] = field(default_factory=list)


def _deal(bins: list[_Bin], ranks: int) -> list[list[list[Bundle]]]:
    """In each round, the rank with the least work so far takes the costliest bin."""
    bins = sorted(bins, key=lambda held: -held.cost)
    dealt: list[list[list[Bundle]]] = [[] for _ in range(ranks)]
    work = [0.0] * ranks
    for start in range(0, len(bins), ranks):
        for rank, held in zip(sorted(range(ranks), key=work.__getitem__), bins[start : start + ranks], strict=True):
            dealt[rank].append(held.bundles)
            work[rank] += held.cost
    return dealt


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


def _balance(weighed: list[tuple[float, Bundle]], count: int, limits: Limits) -> list[_Bin] | None:
    """Put the costliest bundle left into the cheapest bin that has room. None if the bins are too few."""
    bins = [_Bin() for _ in range(count)]
    cheapest = [(0.0, index) for index in range(count)]
    for cost, bundle in weighed:
        tokens, seats, passed = bundle.tokens, 1 if limits.whole_groups else len(bundle.places), []
        while cheapest:
            held = bins[(entry := heapq.heappop(cheapest))[1]]
            seated = not limits.sequences or held.seats + seats <= limits.sequences
            if not held.bundles or (seated and held.tokens + tokens <= limits.tokens):
                break
            passed.append(entry)
        else:
            return None
        held.cost, held.tokens, held.seats = held.cost + cost, held.tokens + tokens, held.seats + seats
        held.bundles.append(bundle)
        if held.seats != limits.sequences:
            passed.append((held.cost, entry[1]))
        for entry in passed:
            heapq.heappush(cheapest, entry)
    return bins
