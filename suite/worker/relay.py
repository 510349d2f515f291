"""Passing a command's microbatches on to the ranks that compute them together, so that they are sent only once."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from suite.config.sections import Layout
from suite.device.rendezvous import link_group
from suite.rpc import channel
from suite.rpc.messages import Forward, MicrobatchInput


class Relay:
    """Among the ranks of one data-parallel replica. The data is on the host, so it travels over gloo."""

    def __init__(self, store: dist.Store, pool: str, layout: Layout, gpus: int, rank: int, timeout: timedelta) -> None:
        dp_rank = layout.dp_rank(rank, gpus)
        members = [each for each in range(gpus) if layout.dp_rank(each, gpus) == dp_rank]
        self._is_first = rank == members[0]
        self._group = link_group(store, f"relay/{pool}/{dp_rank}", members.index(rank), len(members), "gloo", timeout)

    def share(self, command: Forward[Any]) -> None:
        data = bytearray(channel.encode(command.microbatches)) if self._is_first else bytearray()
        self._broadcast(size := torch.tensor([len(data)], device="cpu"))
        data = data or bytearray(int(size))
        self._broadcast(torch.frombuffer(data, dtype=torch.uint8))
        if not self._is_first:
            command.microbatches = channel.decoder(list[MicrobatchInput]).decode(data)

    def _broadcast(self, tensor: torch.Tensor) -> None:
        options = dist.BroadcastOptions()
        options.rootRank = 0
        self._group.broadcast([tensor], options).wait()
