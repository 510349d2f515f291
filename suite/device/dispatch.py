"""From tokens to rows that are sorted by this rank's experts, and back. A token has one row for each of its experts.

Under expert parallelism the host waits for the device once in each call of a layer, to learn how many rows there are.
Without it, the host never waits.
"""

from typing import Protocol

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from suite.device.copies import Copies, apply_linear_map
from suite.device.expert_rows import ExpertRows


class Dispatch(Protocol):
    rows: ExpertRows

    def send(self, x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """From [tokens, hidden] and the choices' weights, [tokens, top_k], to [rows, hidden] and [rows, 1]."""

    def combine(self, rows: Tensor) -> Tensor:
        """For each of this rank's tokens, the sum of its rows."""


def dispatch_for(chosen: Tensor, own: int, group: dist.ProcessGroup | None) -> Dispatch:
    """`chosen` is [tokens, top_k]. The group's ranks hold `own` experts each, in turn."""
    if group is None or group.size() == 1:
        return _Local(chosen, own)
    if group.size() < chosen.size(1):
        return _AllGather(chosen, own, group)
    return _AllToAll(chosen, own, group)


class _Local:
    def __init__(self, chosen: Tensor, count: int) -> None:
        experts, self._choices = chosen.flatten().sort(stable=True)
        self._copies = Copies(self._choices // chosen.size(1), len(chosen))
        self.rows = ExpertRows(experts, count)

    def send(self, x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        return self._copies.make(x), _pick(weights, self._choices).to(x.dtype)

    def combine(self, rows: Tensor) -> Tensor:
        return self._copies.add_up(rows)


class _AllToAll:
    """Each row travels to the rank that holds its expert."""

    def __init__(self, chosen: Tensor, own: int, group: dist.ProcessGroup) -> None:
        self._group = group
        ranks = group.size()
        self._local = _Local(chosen, own * ranks)
        sent = self._local.rows.sizes
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=group)
        counts = np.array(torch.stack([sent, received]).tolist()).reshape(2, ranks, own)
        self._sent, self._received = counts.sum(2).tolist()

        # Rows arrive by rank, and by expert only within a rank's.
        numbers = self._local.rows.numbers % own
        arrived, self._order = numbers.repeat_interleave(received, output_size=sum(self._received)).sort(stable=True)
        self._inverse = self._order.argsort()
        self.rows = ExpertRows(arrived, own, counts[1].sum(0).tolist())

    def send(self, x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        x, weights = self._local.send(x, weights)
        return apply_linear_map(x, self._there, self._back), apply_linear_map(weights, self._there, self._back)

    def combine(self, rows: Tensor) -> Tensor:
        return self._local.combine(apply_linear_map(rows, self._back, self._there))

    def _there(self, rows: Tensor) -> Tensor:
        return self._all_to_all(rows, self._sent, self._received).index_select(0, self._order)

    def _back(self, rows: Tensor) -> Tensor:
        return self._all_to_all(rows.index_select(0, self._inverse), self._received, self._sent)

    def _all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        out = rows.new_empty(sum(received), rows.size(1))
        dist.all_to_all_single(out, rows.contiguous(), received, sent, group=self._group)
        return out


class _AllGather:
    """Each token travels once to every rank. That is less traffic where a token has more experts than there are ranks.

    Ranks have different numbers of tokens, so each pads its own to the longest.
    """

    def __init__(self, chosen: Tensor, own: int, group: dist.ProcessGroup) -> None:
        self._group = group
        self._tokens, top_k = chosen.shape
        experts = own * group.size()
        counts = self._counts_of_all_ranks(chosen.flatten(), experts)
        self._longest = int(counts.sum(1).max()) // top_k

        # Of all ranks' choices in the order of their experts, this rank's rows are one stretch. Padding comes last.
        first = own * group.rank()
        own_counts = counts[:, first : first + own].sum(0)
        start = int(counts[:, :first].sum())
        stretch = slice(start, start + int(own_counts.sum()))
        ascending, choices = self._gather(chosen, padding=experts).flatten().sort(stable=True)
        self._choices = choices[stretch].clone()
        self._copies = Copies(self._choices // top_k, self._longest * group.size())
        self.rows = ExpertRows(ascending[stretch] - first, own, own_counts.tolist())

    def send(self, x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        rows = self._copies.make(apply_linear_map(x, self._gather, self._reduce))
        all_weights = apply_linear_map(weights, self._gather, self._reduce)
        return rows, _pick(all_weights, self._choices).to(x.dtype)

    def combine(self, rows: Tensor) -> Tensor:
        return apply_linear_map(self._copies.add_up(rows), self._reduce, self._gather)

    def _counts_of_all_ranks(self, choices: Tensor, experts: int) -> np.ndarray:
        """[ranks, experts]: how many of each rank's tokens chose each expert."""
        own = choices.new_zeros(experts).index_add_(0, choices, torch.ones_like(choices))
        counts = own.new_empty(self._group.size() * experts)
        dist.all_gather_into_tensor(counts, own, group=self._group)
        return np.array(counts.tolist()).reshape(-1, experts)

    def _gather(self, x: Tensor, padding: int = 0) -> Tensor:
        padded = F.pad(x, (0, 0, 0, self._longest - len(x)), value=padding).contiguous()
        out = x.new_empty(self._group.size() * self._longest, x.size(1))
        dist.all_gather_into_tensor(out, padded, group=self._group)
        return out

    def _reduce(self, x: Tensor) -> Tensor:
        out = x.new_empty(self._longest, x.size(1))
        dist.reduce_scatter_tensor(out, x.contiguous(), group=self._group)
        return out[: self._tokens]


def _pick(weights: Tensor, choices: Tensor) -> Tensor:
    """[rows, 1], in float32. `choices` are places in the flattened weights."""
    return weights.reshape(-1, 1).float().index_select(0, choices)
