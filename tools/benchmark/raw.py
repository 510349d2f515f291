"""What the machine can do at best, and the pager beside it. Each generator does a turn's work and yields its report."""

import json
import os
import sys
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from turns import wait_for_turn

from suite.config.sections import PagingSettings
from suite.device.device import Device
from suite.device.pager import Pager
from suite.models.architecture import Architecture
from suite.models.families import read_architecture
from suite.rpc.store import StoreServer
from suite.worker.store_client import StoreClient

Reports = Iterator[dict[str, float]]
TIMEOUT = timedelta(minutes=10)


def products(model: Architecture, device: Device) -> Reports:
    """One layer's projections of 2048 tokens, again and again."""
    pairs = [(torch.randn(2048, shape[1]), torch.randn(shape)) for shape in model.projections(0).values()] * 5
    while True:
        for tokens, weight in pairs:
            F.linear(tokens, weight)
        yield {"flops": sum(2 * len(tokens) * weight.numel() for tokens, weight in pairs)}


def broadcast(model: Architecture, device: Device) -> Reports:
    """As many bytes as the weights have, in one piece, over gloo. The receiver reports, as it finishes last."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    server = StoreServer("127.0.0.1")
    sender = not os.fork()
    store = StoreClient(server.access, TIMEOUT)
    dist.init_process_group("gloo", store=store, rank=int(not sender), world_size=2, timeout=TIMEOUT)
    weights = torch.ones(model.parameters)
    while True:
        dist.broadcast(weights, 0)  # in the sender, it raises once the receiver has gone
        if not sender:
            yield {"bytes": weights.nbytes}


def copy(model: Architecture, device: Device) -> Reports:
    """The bytes of the weights and of AdamW's two moments, in one piece, there and back."""
    here, there = torch.ones(3 * model.parameters), torch.ones(3 * model.parameters)
    while True:
        there.copy_(here)
        here.copy_(there)
        yield {"bytes": 2 * here.nbytes}


def pager(model: Architecture, device: Device) -> Reports:
    """As a trainer holds them: the weights in one buffer, and the moments by parameter."""
    pages = Pager(device, int(PagingSettings().offload_bucket_mb * 2**20))
    parts = [
        pages.add("weights", [torch.ones(model.parameters)], paged=True),
        pages.add("moments", [torch.ones(shape) for shape in model.shapes().values() for _ in range(2)], paged=True),
    ]
    while True:
        pages.need()
        pages.need(*parts)
        yield {"bytes": 2 * sum(part.size for part in parts)}


def main(kind: str, model: str) -> None:
    work = {each.__name__: each for each in (products, broadcast, copy, pager)}[kind]
    for report in work(read_architecture(Path(model)), Device.select(None)):
        wait_for_turn(**report)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
