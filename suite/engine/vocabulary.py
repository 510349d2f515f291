"""Reductions over a vocabulary that is sharded over the tensor-parallel ranks.

Logits exist in float32 for one chunk of tokens at a time, and backward computes them again.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from suite.losses.distillation import divergence_terms

_EXCLUDED = -1e30  # a logit of no probability. It is finite, so that 0 x its logarithm is 0.


@dataclass(frozen=True)
class Shard:
    """This rank's part of the vocabulary, and how to go through it."""

    size: int  # the weight's further rows are padding, or tokens that a teacher lacks
    temperature: float
    chunk: int
    group: dist.ProcessGroup

    def chunks(self, tokens: int) -> list[slice]:
        return [slice(start, start + self.chunk) for start in range(0, tokens, self.chunk)]

    def logits(self, hidden: Tensor, weight: Tensor) -> Tensor:
        logits = F.linear(hidden, weight[: self.size]).float()
        return logits if self.temperature == 1 else logits.div_(self.temperature)

    def gather(self, values: Tensor) -> Tensor:
        """Every rank's values, along a new first dimension."""
        if self.group.size() == 1:
            return values[None]
        gathered = values.new_empty(self.group.size(), *values.shape)
        dist.all_gather_into_tensor(gathered.flatten(), values.flatten(), group=self.group)
        return gathered

    def backward(
        self, hidden: Tensor, weight: Tensor, slopes: Callable[[slice], Tensor], train_weight: bool
    ) -> tuple[Tensor, Tensor | None]:
        """`slopes` gives the gradient of a chunk's logits before the temperature."""
        hidden_gradient = torch.empty_like(hidden)
        weight_gradient = torch.zeros_like(weight, dtype=torch.float32) if train_weight else None
        for part in self.chunks(len(hidden)):
            gradient = slopes(part).to(hidden.dtype)
            hidden_gradient[part] = gradient @ weight[: self.size]
            if weight_gradient is not None and hidden.dtype == torch.float32:
                weight_gradient[: self.size].addmm_(gradient.T, hidden[part])
            elif weight_gradient is not None:
                weight_gradient[: self.size] += gradient.T @ hidden[part]
        return hidden_gradient, None if weight_gradient is None else weight_gradient.to(weight.dtype)


class LogProbs(torch.autograd.Function):
    """[tokens, 2]: each label's log-probability, and the entropy, which has no gradient."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, shard: Shard) -> Tensor:
        """`labels` count from this shard's first token."""
        held, labels = (labels >= 0) & (labels < shard.size), labels.clamp(0, shard.size - 1)
        # The largest logit; with z = logit - that, the sums of exp(z) and of z exp(z), and the label's z.
        found = hidden.new_empty(4, len(hidden), dtype=torch.float32)
        for part in shard.chunks(len(hidden)):
            logits = shard.logits(hidden[part], weight)
            found[0, part] = logits.amax(-1)
            logits -= found[0, part, None]
            scaled = logits.exp()
            found[1, part] = scaled.sum(-1)
            found[2, part] = scaled.mul_(logits).sum(-1)
            found[3, part] = logits.gather(1, labels[part, None])[:, 0]
        peaks, totals, moments, chosen, owner = shard.gather(torch.cat([found, held[None]])).unbind(1)
        peak = peaks.amax(0)
        lower = peaks - peak
        total = (totals * lower.exp()).sum(0)
        mean = ((moments + lower * totals) * lower.exp()).sum(0) / total
        ctx.save_for_backward(hidden, weight, labels, held, peak + total.log())
        ctx.shard = shard
        return torch.stack([((chosen + lower) * owner).sum(0) - total.log(), total.log() - mean], dim=1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, labels, held, normalizers = ctx.saved_tensors
        scale = gradient[:, :1] / ctx.shard.temperature

        def slopes(part: slice) -> Tensor:
            probabilities = ctx.shard.logits(hidden[part], weight).sub_(normalizers[part, None]).exp_()
            return probabilities.mul_(-scale[part]).scatter_add_(1, labels[part, None], scale[part] * held[part, None])

        return *ctx.shard.backward(hidden, weight, slopes, ctx.needs_input_grad[1]), None, None


@dataclass(frozen=True)
class Teaching:
    hidden: Tensor  # the teacher's, for the same tokens
    weight: Tensor  # its head, sharded like the student's
    beta: float
    top_k: int | None  # both distributions are renormalised over the teacher's most likely tokens


class Divergence(torch.autograd.Function):
    """[tokens]: the generalised Jensen-Shannon divergence from the teacher."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, teacher: Teaching, shard: Shard) -> Tensor:
        floors, normalizers, sums = (hidden.new_empty(rows, len(hidden), dtype=torch.float32) for rows in (1, 2, 2))
        for part in shard.chunks(len(hidden)):
            pair = [shard.logits(hidden[part], weight), shard.logits(teacher.hidden[part], teacher.weight)]
            if teacher.top_k:
                floors[0, part] = _kth_largest(pair[1], teacher.top_k, shard)
                _exclude(pair, floors[0, part])
            normalizers[:, part] = shard.gather(torch.stack([logits.logsumexp(-1) for logits in pair])).logsumexp(0)
            sums[:, part] = torch.stack([terms.sum(-1) for terms in _terms(pair, normalizers[:, part], teacher.beta)])
        divergence, total_slope = shard.gather(sums).sum(0)
        ctx.save_for_backward(hidden, weight, floors[0], normalizers, total_slope)
        ctx.teacher, ctx.shard = teacher, shard
        return divergence.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, floors, normalizers, total_slope = ctx.saved_tensors
        teacher, shard = ctx.teacher, ctx.shard

        def slopes(part: slice) -> Tensor:
            pair = [shard.logits(hidden[part], weight), shard.logits(teacher.hidden[part], teacher.weight)]
            if teacher.top_k:
                _exclude(pair, floors[part])
            own = _terms(pair, normalizers[:, part], teacher.beta)[1]
            own -= pair[0].exp_().mul_(total_slope[part, None])  # through the softmax
            return own.mul_(gradient[part, None] / shard.temperature)

        return *shard.backward(hidden, weight, slopes, ctx.needs_input_grad[1]), None, None


def _terms(pair: list[Tensor], normalizers: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """Turns the student's and the teacher's logits into log-probabilities, in place."""
    return divergence_terms(pair[0].sub_(normalizers[0, :, None]), pair[1].sub_(normalizers[1, :, None]), beta)


def _kth_largest(logits: Tensor, k: int, shard: Shard) -> Tensor:
    own = F.pad(logits.topk(min(k, shard.size)).values, (0, max(0, k - shard.size)), value=_EXCLUDED)
    return shard.gather(own).transpose(0, 1).flatten(1).topk(k).values[:, -1]


def _exclude(pair: list[Tensor], floors: Tensor) -> None:
    unlikely = pair[1] < floors[:, None]
    for logits in pair:
        logits.masked_fill_(unlikely, _EXCLUDED)
