"""Reductions over a vocabulary that is sharded over the tensor-parallel ranks.

Logits exist for one chunk of tokens at a time. The weight's gradient goes straight into DDP's buffer.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from suite.device import kernels
from suite.device.compiled import compiled
from suite.models.verdict import LogitTransform

EXCLUDED = -1e30  # a logit of no probability. It is finite, so that 0 x its logarithm is 0.


@dataclass(frozen=True)
class VocabShard:
    """This rank's part of the vocabulary, and how to go through it."""

    size: int  # the weight's further rows are padding, or tokens that a teacher lacks
    temperature: float
    chunk: int
    group: dist.ProcessGroup
    transform: LogitTransform = field(default_factory=LogitTransform)

    @property
    def divisor(self) -> float:
        """From the results of `finish` to the softmax's input. So a constant factor costs no pass of its own."""
        return self.temperature / (self.transform.softcap or self.transform.scale)

    @property
    def gradient_divisor(self) -> float:
        """The same for the gradient of the products, where the cap has a slope of 1."""
        return self.temperature / self.transform.scale

    def chunks(self, stop: int, start: int = 0) -> list[slice]:
        """As few as possible, and of equal size."""
        count = -(-(stop - start) // self.chunk)
        bounds = [start + (stop - start) * index // count for index in range(count)]
        return [slice(*ends) for ends in itertools.pairwise([*bounds, stop])]

    def finish(self, products: Tensor, bias: Tensor | None) -> Tensor:
        """In place: the model's logits, but for a constant factor. Capped ones lie between -1 and 1."""
        if bias is not None:
            products += bias[: self.size]
        if self.transform.softcap:
            products.mul_(self.transform.scale / self.transform.softcap).tanh_()
        return products

    def logits(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Rows are padded to an odd multiple of 64. Products are slow on unaligned rows, and on a power of two."""
        logits = hidden.new_empty(len(hidden), (-(-self.size // 64) | 1) * 64)
        logits[:, self.size :] = EXCLUDED
        torch.mm(hidden, weight[: self.size].T, out=logits[:, : self.size])
        self.finish(logits[:, : self.size], bias)
        return logits

    def gather(self, values: Tensor) -> Tensor:
        """Every rank's values, along a new first dimension."""
        if self.group.size() == 1:
            return values[None]
        gathered = values.new_empty(self.group.size(), *values.shape)
        dist.all_gather_into_tensor(gathered.flatten(), values.flatten(), group=self.group)
        return gathered

    def backward(self, gradient: Tensor, hidden: Tensor, weight: Any, bias_gradient: Tensor | None) -> Tensor:
        """From the gradient of a chunk's products, to that of its hidden states."""
        if bias_gradient is not None:
            bias_gradient[: self.size] += gradient.sum(0, dtype=torch.float32)
        if weight.requires_grad:
            kernels.add_product(weight.main_grad[: self.size], gradient.T, hidden)
        return gradient @ weight[: self.size]


@dataclass(frozen=True)
class FusedLossGrad:
    """The loss is a sum over stretches of the outputs, so a stretch's gradient is known once its values are."""

    of: Callable[[Tensor], Tensor]  # from the values so far, to the loss's derivative by it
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


class Reduction(ABC):
    """From each token's logits to its `values`, and back. It holds on to the logits of the chunk that it last read."""

    values: Tensor

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, shard: VocabShard) -> None:
        self.hidden, self.weight, self.bias = hidden.detach(), weight, bias
        self.shard = shard
        self.bias_gradient: Tensor | None = None
        if bias is not None and bias.requires_grad:
            self.bias_gradient = torch.zeros_like(bias, dtype=torch.float32)
        self._hidden_gradient: Tensor | None = None
        self._held: tuple[slice, list[Tensor]] | None = None

    def forward(self, loss_grad: FusedLossGrad | None) -> Tensor:
        """Given `loss_grad`, a chunk is differentiated while its logits exist. Otherwise backward forms them again."""
        if loss_grad is None:
            self._read_all(self.shard.chunks(len(self.hidden)))
        else:
            self._hidden_gradient = torch.empty_like(self.hidden)
            for span in loss_grad.spans(len(self.hidden), self.shard):
                parts = self.shard.chunks(span.stop, span.start)
                self._read_all(parts)
                self._differentiate(parts[::-1], loss_grad.of(self.values), self._hidden_gradient)
        self._held = None
        return self.values.clone()

    def backward(self, gradient: Tensor) -> Tensor:
        """From the gradient of `values` to that of the hidden states."""
        if self._hidden_gradient is None:
            self._hidden_gradient = torch.empty_like(self.hidden)
            self._differentiate(self.shard.chunks(len(self.hidden)), gradient, self._hidden_gradient)
        return self._hidden_gradient

    def form_logits(self, part: slice) -> list[Tensor]:
        """The model's own come first."""
        return [self.shard.logits(self.hidden[part], self.weight, self.bias)]

    @abstractmethod
    def read(self, part: slice, logits: list[Tensor]) -> None:
        """Fill in the part's `values`."""

    @abstractmethod
    def into_gradient(self, part: slice, logits: list[Tensor], gradient: Tensor) -> None:
        """In place of the model's own logits: the gradient of their products, given that of the part's `values`."""

    def _read_all(self, parts: list[slice]) -> None:
        for part in parts:
            self.read(part, self._logits(part))

    def _differentiate(self, parts: list[slice], gradient: Tensor, hidden_gradient: Tensor) -> None:
        for part in parts:
            self.into_gradient(part, self._logits(part), gradient[part])
            hidden_gradient[part] = self.shard.backward(
                self._logits(part)[0][:, : self.shard.size], self.hidden[part], self.weight, self.bias_gradient
            )
            self._held = None

    def _logits(self, part: slice) -> list[Tensor]:
        if self._held is None or self._held[0] != part:
            self._held = None  # or two chunks' would exist at once
            self._held = part, self.form_logits(part)
        return self._held[1]


class LogProbs(torch.autograd.Function):
    """[tokens, 2]: each label's log-probability, and the entropy, which has a gradient only `with_entropy`."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        shard: VocabShard,
        loss_grad: FusedLossGrad | None = None,
        bias: Tensor | None = None,
        with_entropy: bool = False,
    ) -> Tensor:
        """`labels` count from this shard's first token."""
        ctx.softmax = _Softmax(hidden, weight, bias, shard, labels, with_entropy)
        return ctx.softmax.forward(loss_grad)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        softmax, ctx.softmax = ctx.softmax, None
        return softmax.backward(gradient), None, None, None, None, softmax.bias_gradient, None


class _Softmax(Reduction):
    def __init__(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, shard: VocabShard, labels: Tensor, with_entropy: bool
    ) -> None:
        super().__init__(hidden, weight, bias, shard)
        self._labels = labels.where(labels < shard.size, -1).clamp(min=-1)  # -1: another rank's
        self._with_entropy = with_entropy
        self.values = hidden.new_zeros(len(hidden), 2, dtype=torch.float32)
        self._normalizers = hidden.new_empty(len(hidden), dtype=torch.float32)

    def read(self, part: slice, logits: list[Tensor]) -> None:
        divisor = self.shard.divisor
        found = _softmax_sums(logits[0], self._labels[part], divisor)
        peaks, totals, moments, chosen = self.shard.gather(found).unbind(1)
        peak = peaks.amax(0)
        lower = (peaks - peak) / divisor
        total = (totals * lower.exp()).sum(0)
        mean = ((moments + lower * totals) * lower.exp()).sum(0) / total
        logprobs = (chosen.sum(0) - peak) / divisor - total.log()
        self.values[part] = torch.stack([logprobs, total.log() - mean], dim=1)
        self._normalizers[part] = peak + total.log() * divisor

    def into_gradient(self, part: slice, logits: list[Tensor], gradient: Tensor) -> None:
        (own,), shard = logits, self.shard
        scale = gradient[:, 0] / shard.gradient_divisor
        entropy = None
        if self._with_entropy:
            entropy = gradient[:, 1] / shard.gradient_divisor, self.values[part, 1].clone()
        common = self._normalizers[part], scale, shard.divisor, bool(shard.transform.softcap), entropy
        places, at_labels = _gradient_at_labels(own, self._labels[part], *common)
        _into_gradient(own, *common)
        own.scatter_(1, places, at_labels)  # compiled with the rest, it would cost a second buffer of logits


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
def _into_gradient(
    logits: Tensor,
    normalizers: Tensor,
    scale: Tensor,
    temperature: float,
    capped: bool = False,
    entropy: tuple[Tensor, Tensor] | None = None,
) -> None:
    """In place: scale x -p. Given `entropy`, a scale of its own and the entropy H, add that scale x -p (log p + H)."""
    logits.copy_(_gradient_of_others(logits, normalizers, scale, temperature, capped, entropy))


@compiled
def _gradient_at_labels(
    logits: Tensor,
    labels: Tensor,
    normalizers: Tensor,
    scale: Tensor,
    temperature: float,
    capped: bool = False,
    entropy: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Each label's column, and its gradient, which is greater by `scale`. It is rounded only after that sum."""
    places = labels.clamp(min=0)[:, None]
    own_logits = logits.gather(1, places)
    own_term = ((labels >= 0) * scale)[:, None]
    if capped:
        own_term = own_term * cap_slopes(own_logits)
    gradient = own_term + _gradient_of_others(own_logits, normalizers, scale, temperature, capped, entropy)
    return places, gradient.to(logits.dtype)


def _gradient_of_others(
    logits: Tensor,
    normalizers: Tensor,
    scale: Tensor,
    temperature: float,
    capped: bool,
    entropy: tuple[Tensor, Tensor] | None,
) -> Tensor:
    """Of words that are not the label, in float32. It overwrites float32 `logits`."""
    slopes = cap_slopes(logits) if capped else None
    logprobs = _cooled(logits.float().sub_(normalizers[:, None]), temperature)
    factors = -scale[:, None]
    if entropy is not None:
        entropy_scale, entropies = entropy[0][:, None], entropy[1][:, None]
        factors = (logprobs + entropies).mul_(-entropy_scale).add_(factors)
    gradient = logprobs.exp_().mul_(factors)
    return gradient if slopes is None else gradient.mul_(slopes)


def cap_slopes(capped: Tensor) -> Tensor:
    """Of tanh, from its results. It is 0 at an excluded logit."""
    return capped.float().square().neg_().add_(1).clamp_(min=0)


def _cooled(logits: Tensor, temperature: float) -> Tensor:
    return logits if temperature == 1 else logits.div_(temperature)


@dataclass(frozen=True)
class TeacherLogits:
    """What the teacher does after its head's product."""

    transform: LogitTransform = field(default_factory=LogitTransform)
    bias: Tensor | None = None


@dataclass(frozen=True)
class DistillTarget:
    hidden: Tensor  # the teacher's, for the same tokens
    weight: Tensor  # its head, sharded like the student's
    beta: float
    top_k: int | None  # both distributions are renormalised over the teacher's most likely tokens
    then: TeacherLogits = TeacherLogits()
