"""The pinned host memory in which a rank's share of a checkpoint waits to be written."""

from collections.abc import Iterator

import torch
from torch import Tensor

from suite.device.device import Device

BLOCK_BYTES = 256 << 20  # torch rounds a pinned allocation up to a power of two
_ALIGNMENT = 64


class Staging:
    """Pinning memory is slow, so the blocks of one save serve all later ones."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._blocks: list[Tensor] = []
        self._block = 0  # the one that is being filled
        self._used = 0  # bytes of that
        self.held = 0  # the bytes of all copies since the last `clear`

    @property
    def size(self) -> int:
        return sum(map(len, self._blocks))

    def clear(self) -> None:
        """Call once all earlier copies have been written, as the next ones overwrite them."""
        self._block = self._used = self.held = 0

    def copy(self, matrix: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Runs of rows on the host, each with the number of its first row. They may be read after `wait`."""
        self.held += matrix.nbytes
        if matrix.is_cpu:  # it needs no pinned memory
            yield 0, matrix.clone()
            return
        row_bytes = matrix.size(1) * matrix.itemsize
        first = 0
        while first < len(matrix):
            free = self._free_bytes(at_least=row_bytes)
            rows = matrix[first : first + len(free) // row_bytes]
            host = free[: rows.nbytes].view(rows.dtype).view(rows.shape)
            host.copy_(rows, non_blocking=True)
            self._used += rows.nbytes + -rows.nbytes % _ALIGNMENT
            yield first, with_own_storage(host)
            first += len(rows)

    def wait(self) -> None:
        self._device.synchronize()

    def _free_bytes(self, at_least: int) -> Tensor:
        while self._block < len(self._blocks):
            free = self._blocks[self._block][self._used :]
            if len(free) >= at_least:
                return free
            self._block += 1
            self._used = 0
        self._blocks.append(self._device.host_buffer(max(BLOCK_BYTES, at_least)))
        return self._blocks[-1]


def with_own_storage(view: Tensor) -> Tensor:
    """The same contiguous memory. Megatron would clone a view, and `torch.save` would write all of its base."""
    start = view.storage_offset() * view.itemsize
    storage = view.untyped_storage()[start : start + view.nbytes]
    return torch.empty(0, dtype=view.dtype).set_(storage, 0, view.shape, view.stride())
