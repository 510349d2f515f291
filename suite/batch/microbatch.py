"""Groups laid out as one row of tokens, with explicit lengths and positions. The one place that shifts targets."""

import collections
import itertools
from collections.abc import Sequence
from typing import Literal

import numpy as np
from msgspec import Struct

from suite.batch.groups import Array, Branch, Group
from suite.batch.image_places import RowImages, numbered, place_images

# Where a head reads: before each scored token, or at each sequence's last token.
Readout = Literal["scored", "last"]
_SHORTEST_STEM = 16
_SMALLEST_SAVING = 1 / 32  # of a row's tokens. Less does not pay for gathering its keys.


class Microbatch(Struct):
    """The row is cut into segments. Segment i's queries are `tokens[query_bounds[i]:query_bounds[i + 1]]`,
    and its keys are `key_index[key_bounds[i]:key_bounds[i + 1]]`: its prefix, then itself."""

    tokens: Array  # with 0 where an image's features go
    positions: Array
    query_bounds: Array
    key_bounds: Array
    key_index: Array | None  # None when no prefix is shared: the keys are then the queries
    real_tokens: int  # the rest is filler, fewer than `multiple` tokens unless there are no groups

    reads: Array  # for each output, the token whose hidden state gives it
    labels: Array  # and the token that it should predict
    lengths: Array  # outputs per sequence
    group_sizes: Array  # sequences per group
    experts: Array | None  # [tokens, layers, top_k]: the routing to replay
    images: RowImages | None = None


class _Row:
    def __init__(self) -> None:
        self.size = 0
        self.tokens: list[Array] = []
        self.positions: list[Array] = []
        self.keys: list[Array] = []

    def add(self, tokens: Array, prefix: Array) -> Array:
        """Append a segment that also attends to the places `prefix`. Return the places of the whole sequence."""
        places = np.concatenate([prefix, np.arange(self.size, self.size + len(tokens))])
        if len(tokens):
            self.tokens.append(tokens)
            self.positions.append(np.arange(len(prefix), len(places)))
            self.keys.append(places)
            self.size += len(tokens)
        return places

    def add_tree(self, tokens: Array, forks: Sequence[tuple[int, int]], prefix: Array) -> Array:
        """Append a branch, with a segment from each fork to the next. Return the places of `prefix` and `tokens`."""
        first, parents = self.size, dict(forks)
        cuts = {0, len(tokens), *parents, *(parent + 1 for parent in parents.values())}
        histories = {-1: prefix}  # by the index of a segment's last token
        for start, stop in itertools.pairwise(sorted(cut for cut in cuts if cut <= len(tokens))):
            histories[stop - 1] = self.add(tokens[start:stop], histories[parents.get(start, start - 1)])
        return np.concatenate([prefix, np.arange(first, self.size)])


def lay_out(
    groups: Sequence[Group], readout: Readout = "scored", multiple: int = 1, share_prefixes: bool = False
) -> Microbatch:
    """`multiple` divides the row's length, for layouts that split it between ranks.

    With `share_prefixes`, a start that groups share, such as a system prompt, stands once, and nothing follows a
    sequence's last output. It cannot replay routing.
    """
    groups, images = numbered(groups)
    row, nothing = _Row(), np.zeros(0, np.int64)
    reads, labels, experts = [], [], []
    fed = [[_fed(group, branch, readout, share_prefixes) for branch in group.branches] for group in groups]
    # What is laid out before a group's branches part. A single sequence is all trunk.
    trunks = [np.concatenate([g.prefix, *own]) if _is_one(g) else g.prefix for g, own in zip(groups, fed, strict=True)]
    stems = _stems(groups, trunks) if share_prefixes else [0] * len(groups)
    laid = {b"": nothing}  # the places of each stem
    for group, tails, trunk, shared in zip(groups, fed, trunks, stems, strict=True):
        if (stem := trunk[:shared].tobytes()) not in laid:
            laid[stem] = row.add(trunk[:shared], nothing)
        prefix = row.add(trunk[shared:], laid[stem])
        experts.append(group.experts)
        for branch, tail in zip(group.branches, tails, strict=True):
            places = prefix if _is_one(group) else row.add_tree(tail, branch.forks, prefix)
            experts.append(branch.experts)
            if readout == "last":
                reads.append(places[-1:])
                labels.append(branch.tokens[-1:])
            else:
                targets = np.flatnonzero(branch.scored)
                if not len(group.prefix) and targets[:1].tolist() == [0]:
                    raise ValueError("a sequence's first token cannot be scored: nothing precedes it")
                if (branch.tokens[targets] < 0).any():
                    raise ValueError("an image's tokens cannot be scored")
                reads.append(places[len(group.prefix) + targets - 1])
                labels.append(branch.tokens[targets])

    real = row.size
    row.add(np.zeros(-real % multiple if real else multiple, np.int64), nothing)
    keys = np.concatenate(row.keys)
    return Microbatch(
        tokens=np.concatenate(row.tokens).clip(min=0).astype(np.int64),
        positions=np.concatenate(row.positions),
        query_bounds=np.cumsum([0, *map(len, row.tokens)], dtype=np.int32),
        key_bounds=np.cumsum([0, *map(len, row.keys)], dtype=np.int32),
        key_index=None if len(keys) == row.size else keys,
        real_tokens=real,
        reads=np.concatenate([nothing, *reads]),
        labels=np.concatenate([nothing, *labels]),
        lengths=np.array([len(places) for places in reads], np.int64),
        group_sizes=np.array([len(group.branches) for group in groups], np.int64),
        experts=_routing(experts, row.size) if readout == "scored" and not share_prefixes else None,
        images=place_images(images, row.tokens, row.keys) if images else None,
    )


def _is_one(group: Group) -> bool:
    return len(group.branches) == 1 and not group.branches[0].forks


def _fed(group: Group, branch: Branch, readout: Readout, share_prefixes: bool) -> Array:
    """When tokens are scored, the last one is only a target: nothing reads its hidden state."""
    if readout == "last" or group.whole_sequences:
        return branch.tokens
    return branch.tokens[: np.flatnonzero(branch.scored).max(initial=0) if share_prefixes else -1]


def _stems(groups: Sequence[Group], trunks: list[Array]) -> list[int]:
    """How many tokens each trunk has in common with all the others that begin like it."""
    alike = collections.defaultdict(list)
    for index, trunk in enumerate(trunks):
        if len(trunk) >= _SHORTEST_STEM and not groups[index].whole_sequences:
            alike[trunk[:_SHORTEST_STEM].tobytes()].append(index)
    lengths, saved = [0] * len(trunks), 0
    for members in (members for members in alike.values() if len(members) > 1):
        shortest = min(len(trunks[index]) for index in members)
        starts = np.stack([trunks[index][:shortest] for index in members])
        length = int(np.append((starts != starts[0]).any(0), True).argmax())
        saved += length * (len(members) - 1)
        for index in members:
            lengths[index] = length
    gathers = any(len(group.prefix) and len(group.branches) > 1 for group in groups)
    tokens = sum(len(group.prefix) + sum(len(branch.tokens) for branch in group.branches) for group in groups)
    return lengths if gathers or saved >= _SMALLEST_SAVING * tokens else [0] * len(trunks)


def _routing(parts: list[Array | None], size: int) -> Array | None:
    known = [part for part in parts if part is not None]
    if not parts or len(known) < len(parts):
        return None
    routing = np.concatenate(known)
    return np.pad(routing, [(0, size - len(routing)), (0, 0), (0, 0)], mode="edge")
