"""The clipped policy-gradient objective of GRPO."""

from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor

from suite.data.batch import Group, branches
from suite.losses.loss import Loss, Outputs, Reading, Sums

T = TypeVar("T")


@dataclass(frozen=True)
class PolicyTargets(Generic[T]):
    advantages: T  # per sequence
    sampler: T  # the rest are log-probabilities, per token
    reference: T | None = None
    old: T | None = None  # None when the batch is on-policy: the old policy is then the current one


class ClippedPolicyLoss(Loss, frozen=True):
    """A mean over each completion's tokens, then over the completions."""

    targets: ClassVar[Any] = PolicyTargets

    temperature: float
    beta: float
    epsilon_low: float
    epsilon_high: float

    @property
    def reading(self) -> Reading:
        return Reading(temperature=self.temperature)

    def denominator(self, groups: list[Group]) -> float:
        return len(branches(groups))

    def __call__(self, outputs: Outputs, targets: PolicyTargets[Tensor]) -> tuple[Tensor, Sums]:
        logprobs, count = outputs.values, len(outputs.values)
        advantages = targets.advantages[outputs.sequence]
        ratio = (logprobs - (logprobs.detach() if targets.old is None else targets.old)).exp()
        plain, clipped = (
            ratio * advantages,
            ratio.clamp(1 - self.epsilon_low, 1 + self.epsilon_high) * advantages,
        )
        losses = -torch.minimum(plain, clipped)
        assert outputs.entropy is not None
        metrics: Sums = {
            "entropy": (outputs.entropy.sum(), count),
            "clip_fraction": ((clipped < plain).sum(), count),
            "logprob_gap": ((logprobs - targets.sampler).abs().sum(), count),
            "kl": (logprobs.new_zeros(()), 0),  # a mean of nothing, unless there is a reference
        }
        if targets.reference is not None:
            gap = (targets.reference - logprobs).clamp(max=20)  # beyond this, exp would swamp the step
            kl = gap.expm1() - gap  # Schulman's k3 estimate
            losses = losses + self.beta * kl
            metrics["kl"] = kl.sum(), count
        return (losses / outputs.lengths[outputs.sequence]).sum(), metrics
