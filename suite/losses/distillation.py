"""The generalised Jensen-Shannon divergence of GKD."""

import math

import torch
from torch import Tensor

from suite.batch.groups import Group, scored_tokens
from suite.losses.loss import HeadSpec, Loss, NoTargets, Outputs, Sums


def divergence_terms(student: Tensor, teacher: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """From log-probabilities, for each word of the vocabulary: its term of the divergence, and that divergence's
    derivative by the student's log-probability of the word, up to a multiple of the student's probability.

    Beta 0 is KL(teacher, student) and beta 1 is KL(student, teacher). Between them it is
    beta KL(teacher, m) + (1 - beta) KL(student, m), with m = beta teacher + (1 - beta) student.
    """
    if beta == 0:
        return teacher.exp() * (teacher - student), -teacher.exp()
    mixture = teacher if beta == 1 else torch.logaddexp(teacher + math.log(beta), student + math.log1p(-beta))
    own = student.exp() * (student - mixture)
    if beta == 1:
        return own, own
    own *= 1 - beta
    return own + beta * teacher.exp() * (teacher - mixture), own


class DistillationLoss(Loss, frozen=True):
    """A mean over the step's scored tokens. The head applies `divergence_terms`, chunk by chunk."""

    beta: float
    temperature: float
    top_k: int | None
    sft_weight: float

    @property
    def head_spec(self) -> HeadSpec:
        return HeadSpec("divergence", self.temperature, beta=self.beta, top_k=self.top_k, labels=self.sft_weight > 0)

    @property
    def per_token(self) -> bool:
        return True

    def denominator(self, groups: list[Group]) -> float:
        return scored_tokens(groups)

    def __call__(self, outputs: Outputs, targets: NoTargets) -> tuple[Tensor, Sums]:
        divergence = outputs.values.sum()
        likelihood = 0 if outputs.logprobs is None else outputs.logprobs.sum()
        return divergence - self.sft_weight * likelihood, {"divergence": (divergence, len(outputs.values))}
