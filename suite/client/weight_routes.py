"""Where each replica gets its new weights from, so that they cross the network once for each node."""

import collections
import contextlib
from collections.abc import Iterable
from dataclasses import dataclass

from suite.client.jobs import Seat
from suite.common.errors import RunError
from suite.rpc.messages import Access, Generate, Prefetch, TakeWeights

_MOST_READERS = 4  # of one copy. A single connection does not fill a cluster's network.


@dataclass
class _Copy:
    """A node's, in the host memory of one of its replicas."""

    holder: Seat
    version: int
    source: Access | None  # while it is under way

    @property
    def access(self) -> Access:
        assert self.holder.replica.serving
        return self.holder.replica.serving.access


class WeightRoutes:
    def __init__(self, trainer: Access, trainer_node: str) -> None:
        self._trainer, self._trainer_node = trainer, trainer_node
        self._copies: dict[str, _Copy] = {}  # by node

    def update(self, seats: Iterable[Seat], version: int) -> None:
        """Send all that can be sent now, towards every replica having this version."""
        stale = collections.defaultdict(list)
        for seat in seats:
            if seat.replica.serving and seat.version < version:
                stale[seat.replica.node].append(seat)
        self._hand_over(stale.pop(self._trainer_node, []), version, [])
        for node, waiting in stale.items():
            copy = self._copies.get(node)
            if copy and not copy.source:
                self._hand_over(waiting, copy.version, [copy.access])
            if not copy or (not copy.source and copy.version < version):
                self._prefetch(node, copy.holder if copy else waiting[0], version)

    def prefetched(self, seat: Seat) -> None:
        self._copies[seat.replica.node].source = None

    def forget(self, seat: Seat) -> None:
        self._copies = {node: copy for node, copy in self._copies.items() if copy.holder is not seat}

    def _hand_over(self, seats: list[Seat], version: int, sources: list[Access]) -> None:
        for seat in seats:
            if seat.version < version:
                seat.version = version
                seat.send(TakeWeights(version, [*sources, self._trainer]))
                # A replica whose last fetch found these weights pauses nothing, and must be told to decode on.
                # The answer also shows that the weights have arrived.
                seat.send(Generate(version, []))

    def _prefetch(self, node: str, holder: Seat, version: int) -> None:
        """Unless all sources are busy."""
        whole = [copy.access for copy in self._copies.values() if not copy.source and copy.version == version]
        reading = [copy.source for copy in self._copies.values() if copy.source]
        source = min([*whole, self._trainer], key=reading.count)
        if reading.count(source) < _MOST_READERS:
            self._copies[node] = _Copy(holder, version, source)
            with contextlib.suppress(RunError):  # it has been lost, and the news is on its way
                holder.replica.workers.tell(holder.replica.ranks[0], Prefetch(version, [source, self._trainer]))
