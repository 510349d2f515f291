"""Expert parallelism: rows travel to the ranks that hold their experts, and back."""

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from suite.device.expert_rows import ExpertRows, apply_linear_map


class Exchange:
    """For one call of one layer. Making it is the one time that the host waits for the device."""

    def __init__(self, experts: Tensor, own: int, group: dist.ProcessGroup) -> None:
        """`experts` is each row's, ascending. The group's ranks hold `own` experts each, in turn."""
        self._group = group
        ranks = group.size()
        sent = ExpertRows(experts, own * ranks).sizes
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=group)
        if experts.is_meta:  # no values: an even spread
            ends = np.linspace(0, len(experts), own * ranks + 1, dtype=int)
            counts = np.tile(np.diff(ends), 2).reshape(2, ranks, own)
        else:
            counts = np.array(torch.stack([sent, received]).tolist()).reshape(2, ranks, own)
        self._sent, self._received = counts.sum(2).tolist()

        # Rows arrive by rank, and by expert only within a rank's.
        numbers = torch.arange(own, device=experts.device).repeat(ranks)
        arrived, self._order = numbers.repeat_interleave(received, output_size=sum(self._received)).sort(stable=True)
        self._inverse = self._order.argsort()
        self.rows = ExpertRows(arrived, own, counts[1].sum(0).tolist())

    def send(self, rows: Tensor) -> Tensor:
        """From this rank's rows to those of its experts."""
        return apply_linear_map(rows, self._there, self._back)

    def send_back(self, rows: Tensor) -> Tensor:
        return apply_linear_map(rows, self._back, self._there)

    def _there(self, rows: Tensor) -> Tensor:
        return self._all_to_all(rows, self._sent, self._received).index_select(0, self._order)

    def _back(self, rows: Tensor) -> Tensor:
        return self._all_to_all(rows.index_select(0, self._inverse), self._received, self._sent)

    def _all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        out = rows.new_empty(sum(received), rows.size(1))
        dist.all_to_all_single(out, rows.contiguous(), received, sent, group=self._group)
        return out
