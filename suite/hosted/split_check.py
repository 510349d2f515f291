"""Proving that a model's layers give the same result when they are split. Threads stand in for the ranks."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from suite.batch.microbatch import lay_out
from suite.hosted.build import decoder_layers
from suite.hosted.compare import CPU, loaded_stage, sample_groups
from suite.hosted.context import UnsupportedBlock
from suite.hosted.context_parallel import StretchContext
from suite.hosted.packed import PackedContext
from suite.hosted.ranks import Ranks
from suite.hosted.tensor_parallel import split_stage
from suite.models.verdict import Verdict

_RANKS = 2
_TIMEOUT = 300  # seconds that a rank waits for the others
_TOLERANCE = 1e-4  # rounding gives about a hundredth of it


@torch.no_grad()
def with_split_problems(reference: Any, verdict: Verdict) -> Verdict:
    """Forward passes suffice, since each collective's backward is its transpose."""
    groups = [group.within_sharing_limit(verdict.sharing_limit) for group in sample_groups()]
    batch = lay_out(groups, multiple=_RANKS, share_prefixes=True)
    stages = [loaded_stage(reference, range(len(decoder_layers(reference))), verdict) for _ in range(_RANKS)]
    context = PackedContext(batch, CPU)
    hidden = F.embedding(context.tokens, reference.get_input_embeddings().weight)
    expected = stages[0](context, hidden)
    stretches = hidden.chunk(_RANKS, dim=1)

    def context_parallel(ranks: Ranks) -> Tensor:
        return stages[ranks.rank](StretchContext(PackedContext(batch, CPU), ranks), stretches[ranks.rank])

    def tensor_parallel(ranks: Ranks) -> Tensor:
        split_stage(stages[ranks.rank], ranks, sequence_parallel=True)
        return stages[ranks.rank](PackedContext(batch, CPU), stretches[ranks.rank])

    verdict = replace(verdict, no_context_parallel=_problem(context_parallel, expected))
    return replace(verdict, no_tensor_parallel=_problem(tensor_parallel, expected))  # last, since it cuts the stages


def _problem(work: Callable[[Ranks], Tensor], expected: Tensor) -> str | None:
    try:
        gap = (torch.cat(on_threads(_RANKS, torch.no_grad()(work)), dim=1) - expected).abs().max()
    except UnsupportedBlock as error:
        return str(error)
    except Exception as error:
        return f"its code fails on a part of the row or of the heads ({type(error).__name__})"
    return None if gap < _TOLERANCE * expected.abs().max() else "its layers give other results when they are split"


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
    barrier = threading.Barrier(size, timeout=_TIMEOUT)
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
