"""Which rank writes which of a model's weights, and in which file. Every rank works out the same answer."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

SHARD_BYTES = 2 << 30
SMALLEST_SHARE = 256 << 20  # of a writer: a small model stays in one file


class Bundle(NamedTuple):
    """Weights that one file must hold together, since the file's format joins them."""

    names: list[str]
    size: int  # in bytes


class Shard(NamedTuple):
    rank: int  # that writes it
    names: list[str]
    size: int


def writer_count(total: float, ranks: int) -> int:
    return max(1, min(ranks, int(total // SMALLEST_SHARE)))


def deal(bundles: Sequence[Bundle], ranks: int) -> list[Shard]:
    """Each writer gets the same number of bytes, to within one bundle.

    The writers take turns in the result, so that one's file is written while the others' are gathered.
    """
    total = sum(bundle.size for bundle in bundles)
    writers = writer_count(total, ranks)
    shares: list[list[Bundle]] = [[] for _ in range(writers)]
    start = 0
    for bundle in bundles:
        middle = start + bundle.size // 2
        shares[min(middle * writers // total, writers - 1)].append(bundle)
        start += bundle.size
    # Fewer writers than ranks are spread over all the nodes.
    by_writer = [_cut(share, rank=writer * ranks // writers) for writer, share in enumerate(shares)]
    return [shard for turn in itertools.zip_longest(*by_writer) for shard in turn if shard]


def _cut(share: list[Bundle], rank: int) -> list[Shard]:
    shards: list[Shard] = []
    for bundle in share:
        if not shards or shards[-1].size + bundle.size > SHARD_BYTES:
            shards.append(Shard(rank, [], 0))
        last = shards[-1]
        shards[-1] = Shard(rank, last.names + bundle.names, last.size + bundle.size)
    return shards
