"""Keeping on the device only what the current verb needs.

A part is paged out by shrinking its storages to nothing, so every view of them stays valid and comes back
with them: Megatron's parameters, buckets and optimizer shards are all views.
"""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from suite.common.phases import count, phase
from suite.device.device import Device


class PagedPart:
    """Tensors that move together.

    Contents that are not `kept` are dropped instead of copied. `constant` ones are copied to the host once.
    """

    def __init__(self, name: str, tensors: Iterable[Tensor], *, paged: bool, kept: bool, constant: bool) -> None:
        self.name, self.paged, self.kept, self.constant = name, paged, kept, constant
        self.resident = True
        self.saved = False  # the host copy is current
        self.host: list[Tensor] = []
        owners = {tensor.untyped_storage().data_ptr(): tensor for tensor in tensors if tensor.numel()}
        self.blocks = [x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage()) for x in owners.values()]
        self.size = sum(map(len, self.blocks))

    @property
    def device_bytes(self) -> int:
        return sum(block.untyped_storage().nbytes() for block in self.blocks)

    def release(self) -> None:
        for block in self.blocks:
            block.untyped_storage().resize_(0)

    def allocate(self) -> None:
        for block in self.blocks:
            block.untyped_storage().resize_(len(block))


class Pager:
    def __init__(self, device: Device, bucket_bytes: int) -> None:
        self.parts: list[PagedPart] = []
        self._device = device
        self._stream = device.new_stream()
        self._bucket = 1 << (max(bucket_bytes, 1).bit_length() - 1)  # pinned memory comes in powers of two

    def add(
        self, name: str, tensors: Iterable[Tensor], *, paged: bool, kept: bool = True, constant: bool = False
    ) -> PagedPart:
        self.parts.append(PagedPart(name, tensors, paged=paged, kept=kept, constant=constant))
        return self.parts[-1]

    def need(self, *parts: PagedPart, overwrite: Iterable[PagedPart] = ()) -> None:
        """Bring these parts in, after sending all other paged ones out. `overwrite` parts come back empty."""
        overwrite = list(overwrite)
        for part in self.parts:
            if part.paged and part.resident and part not in parts and part not in overwrite:
                with phase("page"):
                    self._page_out(part)
        for part in overwrite:
            part.saved = False
        for part in (*overwrite, *parts):
            if not part.resident:
                with phase("page"):
                    self._page_in(part)
            part.saved &= part.constant

    def _page_out(self, part: PagedPart) -> None:
        if part.kept and not part.saved:
            if not part.host:
                starts = range(0, part.size, self._bucket)
                part.host = [self._device.host_buffer(min(self._bucket, part.size - start)) for start in starts]
            with self._device.on_stream(self._stream):
                for block, host in self._pairs(part):
                    host.copy_(block, non_blocking=True)
            self._device.wait_for(self._stream)
            count("paged_bytes", part.size)
            part.saved = True
        part.release()
        part.resident = False

    def _page_in(self, part: PagedPart) -> None:
        part.allocate()
        if part.saved:
            with self._device.on_stream(self._stream):
                for block, host in self._pairs(part):
                    block.copy_(host, non_blocking=True)
            count("paged_bytes", part.size)
        part.resident = True

    def _pairs(self, part: PagedPart) -> Iterator[tuple[Tensor, Tensor]]:
        """Stretches of the part's blocks, each with its place in one host bucket."""
        done = 0
        for block in part.blocks:
            while len(block):
                bucket, offset = divmod(done, self._bucket)
                size = min(len(block), self._bucket - offset)
                yield block[:size], part.host[bucket][offset : offset + size]
                block, done = block[size:], done + size
