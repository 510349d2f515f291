"""The divergence of distillation, over a vocabulary that is sharded over the tensor-parallel ranks.

Both models' logits exist for one chunk of tokens at a time, in the models' own dtype. On a GPU three compiled kernels
read them: for the softmaxes' normalizers, for the divergence, and for its gradient.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from suite.device.compiled import compiled
from suite.engine.vocabulary import EXCLUDED, DistillTarget, FusedLossGrad, Reduction, VocabShard, cap_slopes
from suite.losses.distillation import divergence_terms

Divisors = tuple[float, float]  # from the student's and the teacher's logits to their softmaxes' inputs


class Divergence(torch.autograd.Function):
    """[tokens]: the generalised Jensen-Shannon divergence from the teacher.

    `loss_grad` takes the divergences so far to the loss's derivative by them, in which no token depends on another.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        teacher: DistillTarget,
        shard: VocabShard,
        bias: Tensor | None = None,
        loss_grad: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        ctx.heads = _Heads(hidden, weight, bias, shard, teacher)
        return ctx.heads.forward(FusedLossGrad(loss_grad, ends=None) if loss_grad else None)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        heads, ctx.heads = ctx.heads, None
        return heads.backward(gradient), None, None, None, heads.bias_gradient, None


class _Heads(Reduction):
    """The student's head and the teacher's, and the few numbers for each token that the gradient needs."""

    def __init__(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, shard: VocabShard, teacher: DistillTarget
    ) -> None:
        super().__init__(hidden, weight, bias, shard)
        self.teacher = teacher
        self._teacher_shard = replace(shard, transform=teacher.then.transform)
        self._divisors = shard.divisor, self._teacher_shard.divisor
        self.values = hidden.new_zeros(len(hidden), dtype=torch.float32)
        self._total_slopes = torch.empty_like(self.values)
        self._normalizers = self.values.new_empty(len(hidden), 2)
        self._floors = torch.empty_like(self.values) if teacher.top_k else None  # the least teacher's logit that counts

    def form_logits(self, part: slice) -> list[Tensor]:
        teacher = self.teacher
        of_teacher = self._teacher_shard.logits(teacher.hidden[part], teacher.weight, teacher.then.bias)
        return [*super().form_logits(part), of_teacher]

    def read(self, part: slice, logits: list[Tensor]) -> None:
        student, teacher = logits
        floors = self._floors_of(part)
        if floors is not None and self.teacher.top_k:
            floors.copy_(_kth_largest(teacher, self.teacher.top_k, self.shard))
        own_normalizers = _log_sums(student, teacher, floors, self._divisors)
        self._normalizers[part] = self.shard.gather(own_normalizers).logsumexp(0)
        sums = _divergence_sums(student, teacher, floors, self._divisors, self._normalizers[part], self.teacher.beta)
        self.values[part], self._total_slopes[part] = self.shard.gather(sums).sum(0)

    def into_gradient(self, part: slice, logits: list[Tensor], gradient: Tensor) -> None:
        student, teacher = logits
        _into_divergence_gradient(
            student,
            teacher,
            self._floors_of(part),
            self._divisors,
            self._normalizers[part],
            self.teacher.beta,
            self._total_slopes[part],
            gradient / self.shard.gradient_divisor,
            bool(self.shard.transform.softcap),
        )

    def _floors_of(self, part: slice) -> Tensor | None:
        return None if self._floors is None else self._floors[part]


def _kth_largest(logits: Tensor, k: int, shard: VocabShard) -> Tensor:
    own = F.pad(logits.topk(min(k, shard.size)).values, (0, max(0, k - shard.size)), value=EXCLUDED)
    return shard.gather(own).transpose(0, 1).flatten(1).topk(k).values[:, -1]


@compiled
def _log_sums(student: Tensor, teacher: Tensor, floors: Tensor | None, divisors: Divisors) -> Tensor:
    """[tokens, 2]: each model's log-sum-exp over this rank's words."""
    return torch.stack([each.logsumexp(-1) for each in _softmax_inputs(student, teacher, floors, divisors)], dim=1)


@compiled
def _divergence_sums(
    student: Tensor, teacher: Tensor, floors: Tensor | None, divisors: Divisors, normalizers: Tensor, beta: float
) -> Tensor:
    """[2, tokens]: the sums of both `divergence_terms` over this rank's words."""
    terms, slopes = divergence_terms(*_logprobs(student, teacher, floors, divisors, normalizers), beta)
    return torch.stack([terms.sum(-1), slopes.sum(-1)])


@compiled
def _into_divergence_gradient(
    student: Tensor,
    teacher: Tensor,
    floors: Tensor | None,
    divisors: Divisors,
    normalizers: Tensor,
    beta: float,
    total_slopes: Tensor,
    scale: Tensor,
    capped: bool,
) -> None:
    """In place of the student's logits: `scale` times the divergence's derivative by its softmax's input."""
    student_logprobs, teacher_logprobs = _logprobs(student, teacher, floors, divisors, normalizers)
    _, slopes = divergence_terms(student_logprobs, teacher_logprobs, beta)
    through_normalizer = student_logprobs.exp_().mul_(total_slopes[:, None])
    gradient = slopes.sub_(through_normalizer).mul_(scale[:, None])
    if capped:
        gradient.mul_(cap_slopes(student))
    student.copy_(gradient)


def _softmax_inputs(student: Tensor, teacher: Tensor, floors: Tensor | None, divisors: Divisors) -> list[Tensor]:
    """Copies in float32, without the words that the teacher finds unlikely."""
    pair = [student.float() / divisors[0], teacher.float() / divisors[1]]
    if floors is not None:
        unlikely = teacher < floors[:, None]
        for inputs in pair:
            inputs.masked_fill_(unlikely, EXCLUDED)
    return pair


def _logprobs(
    student: Tensor, teacher: Tensor, floors: Tensor | None, divisors: Divisors, normalizers: Tensor
) -> tuple[Tensor, Tensor]:
    student, teacher = _softmax_inputs(student, teacher, floors, divisors)
    return student.sub_(normalizers[:, :1]), teacher.sub_(normalizers[:, 1:])
