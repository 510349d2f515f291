"""Moving the trainer's weights into the samplers."""

from collections.abc import Iterable, Iterator

from suite.runtime.rendezvous import Link
from suite.weights.stream import Bucket, Rows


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
