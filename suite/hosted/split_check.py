"""Proving that a model's layers give the same result when they are split. Threads stand in for the ranks."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from suite.hosted.ranks import Ranks

TIMEOUT = 300  # seconds that a rank waits for the others


class ThreadRanks(Ranks):
    def __init__(self, rank: int, barrier: threading.Barrier, posted: dict[int, Tensor]) -> None:
        self.rank, self.size = rank, barrier.parties
        self._barrier, self._posted = barrier, posted

    def gather_into(self, whole: Tensor, x: Tensor) -> None:
        whole.copy_(self._everyones(x).flatten(0, 1))

    def _scatter_sum(self, x: Tensor) -> Tensor:
        return self._sum(x).chunk(self.size)[self.rank].clone()

    def _sum(self, x: Tensor) -> Tensor:
        return self._everyones(x).sum(0)

    def _exchange(self, x: Tensor) -> Tensor:
        return torch.cat([theirs.chunk(self.size)[self.rank] for theirs in self._everyones(x)])

    def _everyones(self, x: Tensor) -> Tensor:
        self._posted[self.rank] = x
        self._barrier.wait()
        stacked = torch.stack([self._posted[rank] for rank in range(self.size)])
        self._barrier.wait()
        return stacked


def on_threads(size: int, work: Callable[[Ranks], Any]) -> list[Any]:
    """Each rank's result. If one raises, so does this."""
    barrier = threading.Barrier(size, timeout=TIMEOUT)
    posted: dict[int, Tensor] = {}
    errors: list[Exception] = []

    def run(rank: int) -> Any:
        try:
            return work(ThreadRanks(rank, barrier, posted))
        except Exception as error:
            errors.append(error)
            barrier.abort()

    with ThreadPoolExecutor(size) as pool:
        results = list(pool.map(run, range(size)))
    if errors:
        raise errors[0]
    return results
