"""The speed and the memory of a worker's groups, for `hetsuite doctor`."""

import functools
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from suite.device.device import Device
from suite.device.rendezvous import Link, memory_outside_torch
from suite.rpc.messages import Measured

_ROUNDS = 4


def measure(size: int, device: Device, links: dict[str, Link], outside_before_groups: int) -> Measured:
    tensor = torch.zeros(size // 4, device=device.handle)

    def rate(transfer: Callable[[], object]) -> float:
        transfer()  # opens the connections, and waits for the slowest rank
        device.synchronize()
        started = time.perf_counter()
        for _ in range(_ROUNDS):
            transfer()
        device.synchronize()
        return _ROUNDS * tensor.nbytes / (time.perf_counter() - started)

    def broadcast(link: Link) -> None:
        link.start(tensor)
        link.finish()

    rates = {}
    if dist.is_initialized() and dist.get_world_size() > 1:
        rates["pool"] = rate(lambda: dist.all_reduce(tensor))
    for name, link in links.items():
        rates[name] = rate(functools.partial(broadcast, link))
    gpu_name, _ = device.identity()
    outside = memory_outside_torch(device)
    return Measured(gpu_name or "CPU", rates, outside, nccl_bytes=outside - outside_before_groups)
