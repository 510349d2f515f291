"""Moving the trainer's weights into the samplers."""

from collections.abc import Iterable

from suite.runtime.rendezvous import Link
from suite.weights.pieces import Pieces
from suite.weights.stream import Bucket


def send(stream: Iterable[Bucket], link: Link | None) -> None:
    """Run on every train rank; only the one with the link sends. The next bucket is gathered meanwhile."""
    for bucket in stream:
        if link:
            link.start(bucket.data)
    if link:
        link.finish()


def receive(stream: Iterable[Bucket], link: Link, sampler: Pieces) -> None:
    """Unpack each bucket while the next one arrives."""
    arrived: Bucket | tuple[()] = ()
    for bucket in stream:
        link.start(bucket.data)
        for rows in arrived:
            sampler.write(*rows)
        arrived = bucket
    link.finish()
    for rows in arrived:
        sampler.write(*rows)
