"""The clipped policy-gradient objective of the GRPO family and of PPO, and PPO's value loss."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic, Literal

import torch
from torch import Tensor

from suite.batch.groups import Array, Group, branches, scored_tokens
from suite.losses.loss import HeadSpec, Loss, Outputs, Sums, T, Targets


@dataclass(frozen=True)
class PolicyTargets(Targets, Generic[T]):
    """All per token, and log-probabilities apart from the advantages."""

    advantages: T
    sampler: T
    old: T | None = None  # None when the batch is on-policy: the old policy is then the current one
    reference: T | None = None
    teacher: T | None = None
    kept: T | None = None  # 1 or 0: whether the policy term and the entropy bonus apply


class ClippedPolicyLoss(Loss, frozen=True, kw_only=True):
    """Per token: the policy term, less the entropy bonus, plus the KL penalty."""

    targets: ClassVar[Any] = PolicyTargets

    temperature: float
    low: float  # the bounds of the ratio to the old policy
    high: float
    beta: float = 0.0
    teacher_weight: float = 0.0
    entropy_weight: float = 0.0
    delta: float | None = None  # caps the ratio also where the advantage is negative
    sapo: tuple[float, float] | None = None  # a soft gate's temperatures, for positive advantages and for others
    cispo: bool = False  # cap the ratio as a weight, instead of cutting off the gradient beyond the bounds
    level: Literal["token", "sequence"] = "token"
    correction: str | None = None  # for the sampler's log-probabilities: token or sequence, _truncate or _mask
    correction_limit: float = 2.0
    tokens: float | None = None  # what the sum over tokens is divided by; None: a mean per completion, then over them

    @property
    def head_spec(self) -> HeadSpec:
        return HeadSpec(temperature=self.temperature, entropy=self.entropy_weight != 0)

    @property
    def per_token(self) -> bool:
        return self.level == "token" and not (self.correction or "").startswith("sequence")

    def has_zero_gradient(self, targets: PolicyTargets[list[Array]], places: range) -> bool:
        pulled = self.entropy_weight or (self.beta and targets.reference) or (self.teacher_weight and targets.teacher)
        return not pulled and not any(targets.advantages[place].any() for place in places)

    def denominator(self, groups: list[Group]) -> float:
        return len(branches(groups)) if self.tokens is None else max(self.tokens, 1)

    def __call__(self, outputs: Outputs, targets: PolicyTargets[Tensor]) -> tuple[Tensor, Sums]:
        logprobs, advantages = outputs.values, targets.advantages
        old = logprobs.detach() if targets.old is None else targets.old
        assert outputs.entropy is not None
        metrics = {"entropy": outputs.entropy, "logprob_gap": (old - targets.sampler).abs()}
        if targets.teacher is not None:
            metrics["teacher_kl"] = old - targets.teacher
            advantages = advantages - self.teacher_weight * metrics["teacher_kl"]

        losses, own_metrics = self.policy_term(outputs, replace(targets, advantages=advantages, old=old))
        if self.correction:
            level, _, beyond = self.correction.partition("_")
            weights = _ratio(old - targets.sampler, outputs, level)
            limit = self.correction_limit
            losses = losses * (weights.clamp(max=limit) if beyond == "truncate" else weights.where(weights <= limit, 0))
        if self.entropy_weight:
            losses = losses - self.entropy_weight * outputs.entropy
        if targets.kept is not None:
            losses = losses * targets.kept
        if targets.reference is not None:
            gap = (targets.reference - logprobs).clamp(max=20)  # beyond this, exp would swamp the step
            metrics["kl"] = gap.expm1() - gap  # Schulman's k3 estimate
            losses = losses + self.beta * metrics["kl"]
        if self.tokens is None:
            losses = losses / outputs.lengths[outputs.sequence]
        sums: Sums = {"kl": (logprobs.new_zeros(()), 0)}  # a mean of nothing, unless there is a reference
        sums |= {name: (values.sum(), len(values)) for name, values in metrics.items()}
        return losses.sum(), sums | own_metrics

    def policy_term(self, outputs: Outputs, targets: PolicyTargets[Tensor]) -> tuple[Tensor, Sums]:
        """A loss per token. `targets` has the old log-probabilities, and the teacher's part in its advantages."""
        assert targets.old is not None
        logprobs, advantages = outputs.values, targets.advantages
        ratio = _ratio(logprobs - targets.old, outputs, self.level)
        if self.sapo:
            temperatures = torch.where(advantages > 0, *self.sapo)
            return -4 / temperatures * torch.sigmoid(temperatures * (ratio - 1)) * advantages, {}
        if self.cispo:
            losses = -ratio.detach().clamp(max=self.high) * advantages * logprobs
            return losses, {"clip_fraction": ((ratio > self.high).sum(), len(ratio))}
        plain = (ratio if self.delta is None else ratio.clamp(max=self.delta)) * advantages
        clipped = ratio.clamp(self.low, self.high) * advantages
        return -torch.minimum(plain, clipped), {"clip_fraction": ((clipped < plain).sum(), len(ratio))}


def _ratio(log_ratios: Tensor, outputs: Outputs, level: str) -> Tensor:
    """Per token: its own ratio, or the geometric mean of its sequence's."""
    if level == "sequence":
        log_ratios = (outputs.per_sequence(log_ratios) / outputs.lengths.clamp(min=1))[outputs.sequence]
    return log_ratios.exp()


@dataclass(frozen=True)
class ValueTargets(Targets, Generic[T]):
    returns: T  # per token
    old: T


class ClippedValueLoss(Loss, frozen=True):
    """Half the squared error, or that of the value held within `clip` of the old one if that is larger."""

    targets: ClassVar[Any] = ValueTargets

    clip: float
    weight: float

    @property
    def head_spec(self) -> HeadSpec:
        return HeadSpec("values")

    def denominator(self, groups: list[Group]) -> float:
        return max(scored_tokens(groups), 1)

    def __call__(self, outputs: Outputs, targets: ValueTargets[Tensor]) -> tuple[Tensor, Sums]:
        values = outputs.values
        held = values.clamp(targets.old - self.clip, targets.old + self.clip)
        plain, clipped = (values - targets.returns).square(), (held - targets.returns).square()
        metrics: Sums = {"clip_fraction": ((clipped > plain).sum(), len(values))}
        return self.weight / 2 * torch.maximum(plain, clipped).sum(), metrics
