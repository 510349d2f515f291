"""From the last hidden states to a few numbers per output. The vocabulary is never gathered."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state as mpu
from megatron.core import tensor_parallel
from torch import Tensor, nn

from suite.engine.row import Row
from suite.losses.loss import Reading


class OutputHead(nn.Module):
    """It stands in for Megatron's output layer. `weight` is None where the embedding's is passed instead."""

    def __init__(self, weight: Tensor | None, vocab: int, chunk: int, sequence_parallel: bool) -> None:
        super().__init__()
        self.register_parameter("weight", weight)  # type: ignore[arg-type]
        self.vocab, self.chunk, self.sequence_parallel = vocab, chunk, sequence_parallel
        self.tp, self.cp = mpu.get_tensor_model_parallel_group(), mpu.get_context_parallel_group()

    def forward(self, hidden: Tensor, weight: Tensor, row: Row, reading: Reading) -> Tensor:
        """[outputs, width] in float32, the same on all tensor- and context-parallel ranks."""
        if self.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, False, self.tp)
        values = self._read(hidden.squeeze(1).index_select(0, row.reads), weight, row.labels, reading)
        if self.cp.size() == 1:
            return values
        spread = values.new_zeros(row.output_count, values.size(1)).index_copy(0, row.outputs, values)
        # A sum whose backward is the identity, so each rank keeps the gradient of its own outputs only.
        return tensor_parallel.reduce_from_tensor_model_parallel_region(spread, self.cp)

    def _read(self, hidden: Tensor, weight: Tensor, labels: Tensor, reading: Reading) -> Tensor:
        if reading.kind == "embedding":
            return F.normalize(hidden.float(), dim=-1)
        if reading.kind == "score":
            return F.linear(hidden.float(), weight.float())
        first = self.tp.rank() * len(weight)
        hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden, self.tp)
        if reading.kind == "logprobs":
            real = min(len(weight), self.vocab - first)  # rows beyond these pad the vocabulary
            return _LogProbs.apply(hidden, weight, labels - first, real, reading.temperature, self.chunk, self.tp)
        # The difference of two tokens' logits. A rank that holds neither adds zero times one of its rows.
        rows = [token - first for token in reading.tokens]
        direction = sum(
            weight[row % len(weight)].float() * (sign if 0 <= row < len(weight) else 0)
            for row, sign in zip(rows, (1, -1), strict=True)
        )
        return tensor_parallel.reduce_from_tensor_model_parallel_region((hidden.float() @ direction)[:, None], self.tp)


class _LogProbs(torch.autograd.Function):
    """Each label's log-probability, and the entropy (without gradient), from a shard of the vocabulary.

    Logits exist for one chunk of tokens at a time, and backward computes them again.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        real: int,
        temperature: float,
        chunk: int,
        tp: Any,
    ) -> Tensor:
        held, labels = (labels >= 0) & (labels < real), labels.clamp(0, real - 1)
        peaks = hidden.new_empty(len(hidden), dtype=torch.float32)
        sums = peaks.new_empty(3, len(hidden))  # of exp(z), of z exp(z), and the label's z; z = logit - peak
        for part in _chunks(len(hidden), chunk):
            logits = _logits(hidden[part], weight[:real], temperature)
            peaks[part] = logits.amax(-1)
            logits -= peaks[part, None]
            sums[2, part] = logits.gather(1, labels[part, None])[:, 0]
            scaled = logits.exp()
            sums[0, part] = scaled.sum(-1)
            sums[1, part] = scaled.mul_(logits).sum(-1)
        if tp.size() > 1:
            local_peaks = peaks.clone()
            dist.all_reduce(peaks, dist.ReduceOp.MAX, group=tp)
            lower = local_peaks - peaks
            sums = torch.stack(
                [sums[0] * lower.exp(), (sums[1] + lower * sums[0]) * lower.exp(), (sums[2] + lower) * held]
            )
            dist.all_reduce(sums, group=tp)
        log_total = sums[0].log()
        ctx.save_for_backward(hidden, weight, labels, held, peaks + log_total)
        ctx.settings = real, temperature, chunk
        return torch.stack([sums[2] - log_total, log_total - sums[1] / sums[0]], dim=1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, labels, held, normalizers = ctx.saved_tensors
        real, temperature, chunk = ctx.settings
        scale = gradient[:, :1] / temperature
        hidden_gradient = torch.empty_like(hidden)
        weight_gradient = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        for part in _chunks(len(hidden), chunk):
            slopes = _logits(hidden[part], weight[:real], temperature).sub_(normalizers[part, None]).exp_()
            slopes.mul_(-scale[part]).scatter_add_(1, labels[part, None], scale[part] * held[part, None])
            slopes = slopes.to(hidden.dtype)
            hidden_gradient[part] = slopes @ weight[:real]
            if weight_gradient is None:
                continue
            if hidden.dtype == torch.float32:
                weight_gradient[:real].addmm_(slopes.T, hidden[part])
            else:
                weight_gradient[:real] += slopes.T @ hidden[part]
        return (
            hidden_gradient,
            None if weight_gradient is None else weight_gradient.to(weight.dtype),
            *[None] * 5,
        )


def _chunks(size: int, chunk: int) -> list[slice]:
    return [slice(start, start + chunk) for start in range(0, size, chunk)]


def _logits(hidden: Tensor, weight: Tensor, temperature: float) -> Tensor:
    logits = F.linear(hidden, weight).float()
    return logits if temperature == 1 else logits.div_(temperature)
