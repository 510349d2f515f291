"""Weights on their way to replicas: a copy on the trainer's host, which replicas fetch and pass on to other nodes.

No collective joins the trainer to a replica, so one that dies or freezes holds up only the thread that served it.
"""

import contextlib
import logging
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from msgspec import Struct
from torch import Tensor

from suite.common import heartbeat
from suite.common.errors import RunError
from suite.device.device import Device
from suite.rpc.channel import Channel, Listener, connect
from suite.rpc.messages import Access
from suite.weights.stream import Bucket, Rows

log = logging.getLogger(__name__)


class Fetch(Struct):
    version: int  # the oldest that will do
    first_bucket: int


class Contents(Struct):
    """The buckets' bytes follow it."""

    version: int
    sizes: list[int]


@dataclass(eq=False)
class _Snapshot:
    buckets: list[Tensor]  # of bytes, pinned on a GPU's host
    version: int = -1
    readers: int = 0


class SnapshotServer:
    """It holds the latest snapshot, and an earlier one for as long as that is being read."""

    def __init__(self, address: str, device: Device, timeout: float) -> None:
        self._device, self._timeout = device, timeout
        self._lock = threading.Lock()
        self._latest: _Snapshot | None = None
        self._listener = Listener(address, Fetch, self._serve)
        self.access = self._listener.access

    def take(self, version: int, stream: Iterable[Bucket]) -> None:
        """Copy the trainer's weights. Until that is done, fetches wait."""
        with self._lock:
            snapshot = self._unread()
            for number, bucket in enumerate(stream):
                data = bucket.data.view(torch.uint8)
                self._buffer(snapshot, number, len(data)).copy_(data, non_blocking=True)
            self._device.synchronize()
            snapshot.version, self._latest = version, snapshot

    def prefetch(self, version: int, sources: Sequence[Access]) -> None:
        """Copy another worker's snapshot. If that fails, this one's readers go to their next source."""
        with self._lock:
            snapshot = self._unread()
        try:
            with contextlib.closing(Download(version, sources, self._timeout)) as download:
                for number, size in enumerate(download.sizes):
                    download.read(self._buffer(snapshot, number, size))
        except RunError as error:
            return log.warning("%s", error)
        snapshot.version, self._latest = download.version, snapshot

    def _unread(self) -> _Snapshot:
        """Call with the lock."""
        latest, self._latest = self._latest, None
        return latest if latest and not latest.readers else _Snapshot([])

    def _buffer(self, snapshot: _Snapshot, number: int, size: int) -> Tensor:
        if number == len(snapshot.buckets):
            snapshot.buckets.append(self._device.host_buffer(size))
        return snapshot.buckets[number]

    def _serve(self, channel: Channel) -> None:
        channel.limit_silence(self._timeout)
        fetch = channel.receive()
        with self._lock:
            if not (snapshot := self._latest) or snapshot.version < fetch.version:
                return
            snapshot.readers += 1
        try:
            channel.send(Contents(snapshot.version, list(map(len, snapshot.buckets))))
            for bucket in snapshot.buckets[fetch.first_bucket :]:
                channel.send_bytes(bucket.numpy().data)
        finally:
            with self._lock:
                snapshot.readers -= 1


class Download:
    """One snapshot, bucket by bucket. Where a source fails, the next one takes over."""

    def __init__(self, version: int, sources: Sequence[Access], timeout: float) -> None:
        self.version, self._sources, self._timeout = version, list(sources), timeout
        self._done = 0  # buckets
        self._open()

    def close(self) -> None:
        self._channel.close()

    def read(self, bucket: Tensor) -> None:
        """Fill these bytes on the host with the next bucket."""
        while True:
            try:
                self._channel.receive_into(bucket.numpy().data)
            except OSError:
                self.close()
                self._open()
            else:
                self._done += 1
                return

    def rows(self, stream: Iterable[Bucket], device: Device) -> Iterator[Rows]:
        """Fill the buckets in turn, and give their contents."""
        staging = device.host_buffer(max(self.sizes))
        for bucket in stream:
            heartbeat.beat()
            data = bucket.data.view(torch.uint8)
            self.read(staging[: len(data)])
            data.copy_(staging[: len(data)])
            yield from bucket

    def _open(self) -> None:
        while self._sources:
            with contextlib.suppress(OSError):
                self._channel = connect(self._sources.pop(0), Contents)
                self._channel.limit_silence(self._timeout)
                self._channel.send(Fetch(self.version, self._done))
                contents = self._channel.receive()
                if contents.version == self.version or not self._done:
                    self.version, self.sizes = contents.version, contents.sizes
                    return
                self.close()
        raise RunError(f"no worker could hand over the weights of version {self.version}. Check the network to them.")
