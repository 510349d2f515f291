"""From the last hidden states to a few numbers per output. The vocabulary is never gathered."""

import torch
import torch.nn.functional as F
from megatron.core import parallel_state as mpu
from megatron.core import tensor_parallel
from torch import Tensor, nn

from suite.device.kernels import copy_rows
from suite.engine.row import PackedRow
from suite.engine.vocabulary import DistillTarget, Divergence, LogProbs, VocabShard
from suite.losses.loss import HeadSpec


class OutputHead(nn.Module):
    """It stands in for Megatron's output layer. `weight` is None where the embedding's is passed instead."""

    def __init__(self, weight: Tensor | None, vocab: int, chunk: int, sequence_parallel: bool) -> None:
        super().__init__()
        self.register_parameter("weight", weight)  # type: ignore[arg-type]
        self.vocab, self.chunk, self.sequence_parallel = vocab, chunk, sequence_parallel
        self.tp, self.cp = mpu.get_tensor_model_parallel_group(), mpu.get_context_parallel_group()

    def forward(self, hidden: Tensor, weight: Tensor, row: PackedRow, head_spec: HeadSpec) -> Tensor:
        """[outputs, width], the same on all tensor- and context-parallel ranks."""
        if self.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, False, self.tp)
        # The last token of a shared prefix is read once for each of its branches.
        values = self._read(copy_rows(hidden.squeeze(1), row.reads), weight, row, head_spec)
        if self.cp.size() == 1:
            return values
        spread = values.new_zeros(row.output_count, values.size(1)).index_copy(0, row.outputs, values)
        # A sum whose backward is the identity, so each rank keeps the gradient of its own outputs only.
        return tensor_parallel.reduce_from_tensor_model_parallel_region(spread, self.cp)

    def _read(self, hidden: Tensor, weight: Tensor, row: PackedRow, head_spec: HeadSpec) -> Tensor:
        if head_spec.kind == "hidden":
            return hidden
        if head_spec.kind == "embedding":
            return F.normalize(hidden.float(), dim=-1)
        if head_spec.kind in ("score", "values"):
            return F.linear(hidden.float(), weight.float())
        hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden, self.tp)
        first = self.tp.rank() * len(weight)
        if head_spec.kind == "contrast":
            return self._contrast(hidden, weight, [token - first for token in head_spec.tokens])
        size = min(len(weight), self.vocab - first)
        shard = VocabShard(size, head_spec.temperature, self.chunk, self.tp)
        if head_spec.kind == "logprobs":
            return LogProbs.apply(hidden, weight, row.labels - first, shard, row.loss_grad)
        # Several tensors of a chunk's size exist at once here.
        shard = VocabShard(size, head_spec.temperature, self.chunk // 4, self.tp)
        target = DistillTarget(row.teacher_states, row.teacher_head, head_spec.beta, head_spec.top_k)
        columns = [Divergence.apply(hidden, weight, target, shard)]
        if head_spec.labels:
            untempered = VocabShard(size, 1, self.chunk, self.tp)
            columns.append(LogProbs.apply(hidden, weight, row.labels - first, untempered)[:, 0])
        return torch.stack(columns, dim=1)

    def _contrast(self, hidden: Tensor, weight: Tensor, rows: list[int]) -> Tensor:
        """The difference of two tokens' logits. A rank that holds neither adds zero times one of its rows."""
        direction = sum(
            weight[row % len(weight)].float() * (sign if 0 <= row < len(weight) else 0)
            for row, sign in zip(rows, (1, -1), strict=True)
        )
        return tensor_parallel.reduce_from_tensor_model_parallel_region((hidden.float() @ direction)[:, None], self.tp)
