"""From the last hidden states to a few numbers per output. The vocabulary is never gathered."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from megatron.core import parallel_state as mpu
from megatron.core import tensor_parallel
from torch import Tensor, nn

from suite.device.device import has_fast_kernels
from suite.device.kernels import copy_rows
from suite.engine.divergence import Divergence
from suite.engine.row import PackedRow
from suite.engine.vocabulary import DistillTarget, LogProbs, VocabShard
from suite.losses.loss import HeadSpec
from suite.models.verdict import LogitTransform


class OutputHead(nn.Module):
    """It stands in for Megatron's output layer. `weight` is None where the embedding's is passed instead."""

    def __init__(self, weight: Tensor | None, vocab: int, chunk: int, sequence_parallel: bool) -> None:
        super().__init__()
        self.register_parameter("weight", weight)  # type: ignore[arg-type]
        self.vocab = vocab
        self.chunk = chunk
        self.sequence_parallel = sequence_parallel
        self.transform = LogitTransform()
        self.bias: Tensor | None = None
        self.tp, self.cp = mpu.get_tensor_model_parallel_group(), mpu.get_context_parallel_group()

    def transform_logits(self, transform: LogitTransform, rows: int, dtype: torch.dtype) -> None:
        """`rows` is how many tokens of the vocabulary each rank holds."""
        self.transform = transform
        if transform.bias_name:
            self.bias = nn.Parameter(torch.empty(rows, dtype=dtype))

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
        shard = VocabShard(size, head_spec.temperature, self.chunk, self.tp, self.transform)
        if head_spec.kind == "logprobs":
            labels = row.labels - first
            return LogProbs.apply(hidden, weight, labels, shard, row.loss_grad, self.bias, head_spec.entropy)
        target = DistillTarget(
            row.teacher_states, row.teacher_head, head_spec.beta, head_spec.top_k, row.teacher_logits
        )
        return self._distill(hidden, weight, row, target, shard, head_spec.labels)

    def _distill(
        self, hidden: Tensor, weight: Tensor, row: PackedRow, target: DistillTarget, shard: VocabShard, labels: bool
    ) -> Tensor:
        """The divergence, and with `labels` their log-probabilities beside it."""
        others = []
        if labels:
            own_labels = row.labels - self.tp.rank() * len(weight)
            untempered = replace(shard, temperature=1)
            others.append(LogProbs.apply(hidden, weight, own_labels, untempered, None, self.bias)[:, 0])

        def loss_grad(divergences: Tensor) -> Tensor:
            assert row.loss_grad
            return row.loss_grad.of(torch.stack([divergences, *others], dim=1))[:, 0]

        per_token = row.loss_grad is not None and row.loss_grad.ends is None
        # Several tensors of a chunk's size exist at once, and more where the kernels are not compiled.
        smaller = replace(shard, chunk=self.chunk // (2 if has_fast_kernels(hidden) else 4))
        divergences = Divergence.apply(hidden, weight, target, smaller, self.bias, loss_grad if per_token else None)
        return torch.stack([divergences, *others], dim=1)

    def _contrast(self, hidden: Tensor, weight: Tensor, rows: list[int]) -> Tensor:
        """The difference of two tokens' logits. `rows` count from this rank's first token."""
        if self.transform == LogitTransform():
            direction = _own_row(weight, rows[0]) - _own_row(weight, rows[1])
            return self._sum((hidden.float() @ direction)[:, None])
        products = hidden.float() @ torch.stack([_own_row(weight, row) for row in rows], dim=1)
        if self.bias is not None:
            products = products + torch.stack([_own_row(self.bias, row) for row in rows])
        logits = self._sum(products) * self.transform.scale
        if cap := self.transform.softcap:
            logits = cap * torch.tanh(logits / cap)
        return logits[:, :1] - logits[:, 1:]

    def _sum(self, terms: Tensor) -> Tensor:
        return tensor_parallel.reduce_from_tensor_model_parallel_region(terms, self.tp)


def _own_row(weight: Tensor, row: int) -> Tensor:
    """Where another rank holds it: zero times one of this rank's, so that the weight still reports a gradient."""
    return weight[row % len(weight)].float() * (1 if 0 <= row < len(weight) else 0)
