"""Moving the trainer's weights into the samplers."""

from collections.abc import Iterable, Iterator

import torch

from suite.config.sharing import packed_shapes
from suite.device.rendezvous import Link
from suite.models.architecture import Shapes
from suite.weights.pieces import Pieces
from suite.weights.stream import Bucket, Rows, buckets


def send(stream: Iterable[Bucket], link: Link | None) -> None:
    """Run on every train rank; only the one with the link sends. The next bucket is gathered meanwhile."""
    for bucket in stream:
        if link:
            link.start(bucket.data)
    if link:
        link.finish()


def receive(stream: Iterable[Bucket], link: Link) -> Iterator[Rows]:
    """Each bucket's contents, while the next one arrives."""
    arrived: Iterable[Rows] = ()
    for bucket in stream:
        link.start(bucket.data)
        yield from arrived
        arrived = bucket
    link.finish()
    yield from arrived


def mirror(weights: Pieces, shapes: Shapes, dtype: torch.dtype, bucket_bytes: int, link: Link) -> None:
    """Run at both ends, where both hold every weight whole. Only small ones are packed: the rest travel in place."""
    own_dtypes = {piece.name: str(piece.tensor.dtype).removeprefix("torch.") for piece in weights}
    small = packed_shapes(shapes, dtype.itemsize, bucket_bytes)
    stream = buckets(small, bucket_bytes, dtype, next(iter(weights)).tensor.device, own_dtypes)
    if link.rank == 0:
        send(_filled(stream, weights), link)
    else:
        for rows in receive(stream, link):
            weights.write(*rows)
    for weight in [weights.view([name]) for name in shapes if name not in small]:
        for part in weight.split(max(1, bucket_bytes // weight.itemsize)):
            link.start(part, True)
    link.finish()


def _filled(stream: Iterable[Bucket], weights: Pieces) -> Iterator[Bucket]:
    for bucket in stream:
        for rows in bucket:
            weights.read(*rows)
        yield bucket
