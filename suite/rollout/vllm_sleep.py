"""vLLM's sleep, as parts that the pager moves."""

from typing import Any

import torch

from suite.device.device import Device
from suite.device.pager import PagedPart


class SleepingWeights(PagedPart):
    """vLLM moves its own memory. It falls asleep as a whole, and wakes one part at a time."""

    def __init__(self, engine: Any, level: int, device: Device) -> None:
        super().__init__("sampler weights", (), paged=level > 0, kept=level == 1, constant=True)
        self._engine, self._device = engine, device
        self.loaded = False  # random weights are not worth keeping

    def release(self) -> None:
        self.saved = self.kept and self.loaded
        self._engine.sleep(1 if self.saved else 2)
        self.resident = False
        self._count_unmapped()

    def allocate(self) -> None:
        self.wake("weights")

    def wake(self, tag: str) -> None:
        self._engine.wake_up([tag])  # empties torch's cache first
        self._count_unmapped()

    def _count_unmapped(self) -> None:
        """vLLM unmaps its memory behind the back of torch, which goes on counting the tensors that lay there."""
        if not self._device.gpu:
            return
        from vllm.device_allocator.cumem import CuMemAllocator

        asleep = {address for address, data in CuMemAllocator.get_instance().pointer_to_data.items() if data.is_asleep}
        segments = [segment for segment in torch.cuda.memory_snapshot() if segment["address"] in asleep]
        self._device.set_unmapped(sum(segment["allocated_size"] for segment in segments))


class SleepingCache(PagedPart):
    def __init__(self, weights: SleepingWeights) -> None:
        super().__init__("sampler cache", (), paged=weights.paged, kept=False, constant=False)
        self._weights = weights

    def release(self) -> None:
        if self._weights.resident:
            self._weights.release()

    def allocate(self) -> None:
        self._weights.wake("kv_cache")
