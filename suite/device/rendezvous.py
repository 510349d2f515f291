"""The groups of a run: one torch.distributed world per pool, and links between pools."""

from collections import deque
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from suite.common import heartbeat
from suite.common.errors import RunError
from suite.device.device import Device


def join_pool(store: dist.Store, pool: str, rank: int, size: int, device: Device, timeout: timedelta) -> None:
    dist.init_process_group(
        device.backend, store=dist.PrefixStore(pool, store), rank=rank, world_size=size, timeout=timeout
    )
    probe = torch.ones(1, device=device.handle)
    dist.all_reduce(probe)
    if probe.item() != size:
        raise RunError(f"the {size} workers of the {pool} pool summed ones to {probe.item()}.")


def memory_outside_torch(device: Device) -> int:
    """The bytes in use on a GPU that torch's allocator does not hold: CUDA's, NCCL's and other processes'."""
    if not device.gpu:
        return 0
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved()


def link_group(store: dist.Store, name: str, rank: int, size: int, backend: str, timeout: timedelta) -> Any:
    """A group outside any pool's world, which torch.distributed's functions therefore do not know."""
    store = dist.PrefixStore(f"link/{name}", store)
    if backend == "gloo":
        return dist.ProcessGroupGloo(store, rank, size, timeout)
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return dist.ProcessGroupNCCL(store, rank, size, options)


class Link:
    """A group across pools. Rank 0 broadcasts, and any two ranks can pass a host tensor.

    With `staged`, a GPU's tensors travel through host memory over gloo, for pools that NCCL cannot join.
    """

    def __init__(
        self, store: dist.Store, name: str, rank: int, size: int, device: Device, staged: bool, timeout: timedelta
    ) -> None:
        self.rank, self._staged, self._device = rank, staged, device
        self._sender = rank == 0
        self._host = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._pending: deque[tuple[Any, Tensor]] = deque()
        self._group = link_group(store, name, rank, size, "gloo" if staged else device.backend, timeout)
        probe = torch.full((8,), float(self._sender), device=device.handle)
        self.start(probe)
        self.finish()
        if probe.sum().item() != len(probe):
            raise RunError(f"a test tensor did not cross the {name} link intact. Try `transport: gloo`.")

    def start(self, tensor: Tensor, queued: bool = False) -> None:
        """Start sending or receiving a flat tensor: after finishing the earlier transfers, or `queued` behind them."""
        if self._staged or not queued:
            self.finish()
        wire = tensor = tensor.view(torch.uint8)
        if self._staged:
            if len(self._host) < len(tensor):
                self._host = self._device.host_buffer(len(tensor))
            wire = self._host[: len(tensor)]
            if self._sender:
                wire.copy_(tensor)
        if queued and self._group.size() == 2 and not self._group.supports_coalescing:  # gloo starts a send sooner
            work = self._group.send([wire], 1, 0) if self._sender else self._group.recv([wire], 0, 0)
        else:
            options = dist.BroadcastOptions()
            options.rootRank = 0
            work = self._group.broadcast([wire], options)
        self._pending.append((work, tensor))

    def finish(self) -> None:
        while self._pending:
            heartbeat.beat()
            work, tensor = self._pending.popleft()
            work.wait()
            if self._staged and not self._sender:
                tensor.copy_(self._host[: len(tensor)])

    def broadcast(self, tensor: Tensor, root: int) -> None:
        """Copy a flat tensor from any rank to all the others, and wait for that."""
        data = tensor.view(torch.uint8)
        wire = data.cpu() if self._staged else data
        options = dist.BroadcastOptions()
        options.rootRank = root
        self._group.broadcast([wire], options).wait()
        data.copy_(wire)

    def pass_on(self, tensor: Tensor, source: int, target: int, bucket_bytes: int) -> None:
        """Copy a flat host tensor from one rank to another, which both call this."""
        if not len(tensor):
            return
        where = tensor.device if self._staged else self._device.handle
        for part in tensor.view(torch.uint8).split(bucket_bytes):
            if self.rank == source:
                self._exchange(self._group.send, part.to(where), target)
            else:
                wire = part if self._staged else torch.empty_like(part, device=where)
                self._exchange(self._group.recv, wire, source)
                part.copy_(wire)

    def _exchange(self, operation: Callable[..., Any], tensor: Tensor, peer: int) -> None:
        """In a batch, NCCL sends on the link's own communicator. Outside one, torch makes one for each pair."""
        if self._group.supports_coalescing:
            self._group._start_coalescing()
            operation([tensor], peer, 0)
            self._group._end_coalescing().wait()
        else:
            operation([tensor], peer, 0).wait()
