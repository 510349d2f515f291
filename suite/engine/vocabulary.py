"""Reductions over a vocabulary that is sharded over the tensor-parallel ranks.

Logits exist for one chunk of tokens at a time. The weight's gradient goes straight into DDP's buffer.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from suite.device import kernels
from suite.device.compiled import compiled
from suite.losses.distillation import divergence_terms

_EXCLUDED = -1e30  # a logit of no probability. It is finite, so that 0 x its logarithm is 0.


@dataclass(frozen=True)
class VocabShard:
    """This rank's part of the vocabulary, and how to go through it."""

    size: int  # the weight's further rows are padding, or tokens that a teacher lacks
    temperature: float
    chunk: int
    group: dist.ProcessGroup

    def chunks(self, stop: int, start: int = 0) -> list[slice]:
        """As few as possible, and of equal size."""
        count = -(-(stop - start) // self.chunk)
        bounds = [start + (stop - start) * index // count for index in range(count)]
        return [slice(*ends) for ends in itertools.pairwise([*bounds, stop])]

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

    def backward(self, gradient: Tensor, hidden: Tensor, weight: Any) -> Tensor:
        """From the gradient of a chunk's logits before the temperature, to that of its hidden states."""
        if weight.requires_grad:
            kernels.add_product(weight.main_grad[: self.size], gradient.T, hidden)
        return gradient @ weight[: self.size]


@dataclass(frozen=True)
class FusedLossGrad:
    """The loss is a sum over stretches of the outputs, so a stretch's gradient is known once its values are."""

    of: Callable[[Tensor], Tensor]  # from LogProbs' result so far, to the derivative by each log-probability
    ends: list[int] | None  # of the stretches; None if each output is one

    def spans(self, outputs: int, shard: VocabShard) -> Iterator[slice]:
        """Whole stretches. A span exceeds a chunk only if it is a single one."""
        if self.ends is None:
            yield from shard.chunks(outputs)
            return
        start = 0
        for end, following in itertools.zip_longest(self.ends, self.ends[1:]):
            if end > start and (following is None or following - start > shard.chunk):
                yield slice(start, end)
                start = end


class LogProbs(torch.autograd.Function):
    """[tokens, 2]: each label's log-probability, and the entropy, which has no gradient.

    Given `loss_grad`, it differentiates each chunk while it has the logits. Otherwise backward computes them again.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        shard: VocabShard,
        loss_grad: FusedLossGrad | None = None,
    ) -> Tensor:
        """`labels` count from this shard's first token."""
        softmax = ctx.softmax = _Softmax(hidden.detach(), weight, labels, shard)
        ctx.known = torch.empty_like(hidden) if loss_grad else None
        for span in loss_grad.spans(len(hidden), shard) if loss_grad else [slice(0, len(hidden))]:
            parts = shard.chunks(span.stop, span.start)
            for part in parts:
                softmax.read(part)
            if loss_grad:
                scale = loss_grad.of(softmax.values)
                for part in reversed(parts):
                    ctx.known[part] = softmax.backward(part, scale[part])
        softmax.forget()
        return softmax.values.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        softmax, known = ctx.softmax, ctx.known
        ctx.softmax = ctx.known = None
        if known is None:
            known = torch.empty_like(softmax.hidden)
            for part in softmax.shard.chunks(len(known)):
                known[part] = softmax.backward(part, gradient[part, 0])
        return known, None, None, None, None


class _Softmax:
    """It holds on to the logits of the chunk that it last read."""

    def __init__(self, hidden: Tensor, weight: Tensor, labels: Tensor, shard: VocabShard) -> None:
        self.hidden, self.weight, self.shard = hidden, weight, shard
        self.labels = labels.where(labels < shard.size, -1).clamp(min=-1)  # -1: another rank's
        self.values = hidden.new_zeros(len(hidden), 2, dtype=torch.float32)
        self._normalizers = hidden.new_empty(len(hidden), dtype=torch.float32)
        self._held: tuple[slice, Tensor] | None = None

    def read(self, part: slice) -> None:
        found = _softmax_sums(self._logits(part), self.labels[part], self.shard.temperature)
        peaks, totals, moments, chosen = self.shard.gather(found).unbind(1)
        peak = peaks.amax(0)
        lower = (peaks - peak) / self.shard.temperature
        total = (totals * lower.exp()).sum(0)
        mean = ((moments + lower * totals) * lower.exp()).sum(0) / total
        logprobs = (chosen.sum(0) - peak) / self.shard.temperature - total.log()
        self.values[part] = torch.stack([logprobs, total.log() - mean], dim=1)
        self._normalizers[part] = peak + total.log() * self.shard.temperature

    def backward(self, part: slice, scale: Tensor) -> Tensor:
        logits, temperature = self._logits(part), self.shard.temperature
        self.forget()
        _into_gradient(logits, self.labels[part], self._normalizers[part], scale / temperature, temperature)
        return self.shard.backward(logits[:, : self.shard.size], self.hidden[part], self.weight)

    def forget(self) -> None:
        self._held = None

    def _logits(self, part: slice) -> Tensor:
        """Rows are padded to an odd multiple of 64. Products are slow on unaligned rows, and on a power of two."""
        if self._held is None or self._held[0] != part:
            self.forget()
            size, hidden = self.shard.size, self.hidden[part]
            self._held = part, hidden.new_empty(len(hidden), (-(-size // 64) | 1) * 64)
            self._held[1][:, size:] = _EXCLUDED
            torch.mm(hidden, self.weight[:size].T, out=self._held[1][:, :size])
        return self._held[1]


@compiled
def _softmax_sums(logits: Tensor, labels: Tensor, temperature: float) -> Tensor:
    """The largest logit; with z = (logit - that) / temperature, the sums of exp(z) and z exp(z); the label's logit."""
    peak = logits.amax(-1).float()
    scaled = _cooled(logits - peak[:, None], temperature).exp_()
    total = scaled.sum(-1)
    moment = (scaled.mul_(logits).sum(-1) - peak * total) / temperature
    chosen = logits.gather(1, labels.clamp(min=0)[:, None])[:, 0].float() * (labels >= 0)
    return torch.stack([peak, total, moment, chosen])


@compiled
def _into_gradient(logits: Tensor, labels: Tensor, normalizers: Tensor, scale: Tensor, temperature: float) -> None:
    """In place: scale x (1 at the label - probability). The label's is rounded only after the subtraction."""
    places = labels.clamp(min=0)[:, None]
    at_label = _cooled(logits.gather(1, places) - normalizers[:, None], temperature).exp_()
    at_label = ((labels >= 0).float()[:, None] - at_label) * scale[:, None]
    logits.copy_(_cooled(logits.float().sub_(normalizers[:, None]), temperature).exp_().mul_(-scale[:, None]))
    logits.scatter_(1, places, at_label.to(logits.dtype))


def _cooled(logits: Tensor, temperature: float) -> Tensor:
    return logits if temperature == 1 else logits.div_(temperature)


@dataclass(frozen=True)
class DistillTarget:
    hidden: Tensor  # the teacher's, for the same tokens
    weight: Tensor  # its head, sharded like the student's
    beta: float
    top_k: int | None  # both distributions are renormalised over the teacher's most likely tokens


class Divergence(torch.autograd.Function):
    """[tokens]: the generalised Jensen-Shannon divergence from the teacher."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, teacher: DistillTarget, shard: VocabShard) -> Tensor:
        floors, normalizers, sums = (hidden.new_empty(rows, len(hidden), dtype=torch.float32) for rows in (1, 2, 2))
        for part in shard.chunks(len(hidden)):
            pair = [shard.logits(hidden[part], weight), shard.logits(teacher.hidden[part], teacher.weight)]
            if teacher.top_k:
                floors[0, part] = _kth_largest(pair[1], teacher.top_k, shard)
                _exclude(pair, floors[0, part])
            normalizers[:, part] = shard.gather(torch.stack([logits.logsumexp(-1) for logits in pair])).logsumexp(0)
            sums[:, part] = torch.stack([terms.sum(-1) for terms in _terms(pair, normalizers[:, part], teacher.beta)])
        divergence, total_slope = shard.gather(sums).sum(0)
        ctx.save_for_backward(hidden, floors[0], normalizers, total_slope)
        ctx.weight, ctx.teacher, ctx.shard = weight, teacher, shard
        return divergence.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        hidden, floors, normalizers, total_slope = ctx.saved_tensors
        weight, teacher, shard = ctx.weight, ctx.teacher, ctx.shard

        def loss_grad(part: slice) -> Tensor:
            pair = [shard.logits(hidden[part], weight), shard.logits(teacher.hidden[part], teacher.weight)]
            if teacher.top_k:
                _exclude(pair, floors[part])
            own = _terms(pair, normalizers[:, part], teacher.beta)[1]
            own -= pair[0].exp_().mul_(total_slope[part, None])  # through the softmax
            return own.mul_(gradient[part, None] / shard.temperature)

        found = torch.empty_like(hidden)
        for part in shard.chunks(len(hidden)):
            found[part] = shard.backward(loss_grad(part).to(hidden.dtype), hidden[part], weight)
        return found, None, None, None


def _terms(pair: list[Tensor], normalizers: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """Turns the student's and the teacher's logits into log-probabilities, in place."""
    return divergence_terms(pair[0].sub_(normalizers[0, :, None]), pair[1].sub_(normalizers[1, :, None]), beta)


def _kth_largest(logits: Tensor, k: int, shard: VocabShard) -> Tensor:
    own = F.pad(logits.topk(min(k, shard.size)).values, (0, max(0, k - shard.size)), value=_EXCLUDED)
    return shard.gather(own).transpose(0, 1).flatten(1).topk(k).values[:, -1]


def _exclude(pair: list[Tensor], floors: Tensor) -> None:
    unlikely = pair[1] < floors[:, None]
    for logits in pair:
        logits.masked_fill_(unlikely, _EXCLUDED)
