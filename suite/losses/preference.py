"""Losses on preferences. In a pair, the chosen sequence comes first and the rejected one second."""

from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from suite.losses.loss import HeadSpec, Loss, Outputs, Sums, T, Targets


@dataclass(frozen=True)
class DpoTargets(Targets, Generic[T]):
    reference: T | None = None  # log-probabilities, per token


class DpoLoss(Loss, frozen=True):
    targets: ClassVar[Any] = DpoTargets
    whole_groups: ClassVar[bool] = True

    kind: Literal["sigmoid", "ipo", "hinge"]
    beta: float
    label_smoothing: float
    sft_weight: float  # per chosen token

    def __call__(self, outputs: Outputs, targets: DpoTargets[Tensor]) -> tuple[Tensor, Sums]:
        logprobs = outputs.per_sequence(outputs.values)
        gains = logprobs if targets.reference is None else _gains(outputs, targets.reference)
        margins = self.beta * (gains[0::2] - gains[1::2])
        if self.kind == "sigmoid":
            losses = -(1 - self.label_smoothing) * F.logsigmoid(margins) - self.label_smoothing * F.logsigmoid(-margins)
        elif self.kind == "hinge":
            losses = F.relu(1 - margins)
        else:  # per token, as IPO's authors advise and TRL does
            per_token = gains / outputs.lengths
            losses = (per_token[0::2] - per_token[1::2] - 1 / (2 * self.beta)).square()
        return losses.sum() - self.sft_weight * logprobs[0::2].sum(), _pair_metrics(self.beta * gains)


@dataclass(frozen=True)
class KtoTargets(Targets, Generic[T]):
    reference: T  # log-probabilities, per token
    desirable: T  # 1 or 0


class KtoLoss(Loss, frozen=True):
    targets: ClassVar[Any] = KtoTargets

    beta: float
    baseline: float  # the policy's estimated KL divergence from the reference
    desirable_weight: float
    undesirable_weight: float

    def __call__(self, outputs: Outputs, targets: KtoTargets[Tensor]) -> tuple[Tensor, Sums]:
        gains = _gains(outputs, targets.reference)
        good = targets.desirable > 0
        value = self.beta * torch.where(good, gains - self.baseline, self.baseline - gains)
        losses = torch.where(good, self.desirable_weight, self.undesirable_weight) * torch.sigmoid(-value)
        return losses.sum(), {"accuracy": ((value > 0).sum(), len(value))}


@dataclass(frozen=True)
class RewardModelTargets(Targets, Generic[T]):
    margin: T  # by which a sequence should win: only the chosen one's is read


class RewardModelLoss(Loss, frozen=True):
    """Bradley-Terry, with a penalty that keeps the scores around zero."""

    targets: ClassVar[Any] = RewardModelTargets
    whole_groups: ClassVar[bool] = True

    centering: float

    @property
    def head_spec(self) -> HeadSpec:
        return HeadSpec("score")

    def __call__(self, outputs: Outputs, targets: RewardModelTargets[Tensor]) -> tuple[Tensor, Sums]:
        chosen, rejected = outputs.values[0::2], outputs.values[1::2]
        losses = -F.logsigmoid(chosen - rejected - targets.margin[0::2]) + self.centering * (chosen + rejected).square()
        return losses.sum(), _pair_metrics(outputs.values)


def _gains(outputs: Outputs, reference: Tensor) -> Tensor:
    """Subtracting before summing keeps a small gain from being lost in the rounding of two long sums."""
    return outputs.per_sequence(outputs.values - reference)


def _pair_metrics(rewards: Tensor) -> Sums:
    chosen, rejected = rewards[0::2], rewards[1::2]
    values = {
        "accuracy": chosen > rejected,
        "margin": chosen - rejected,
        "chosen_reward": chosen,
        "rejected_reward": rejected,
    }
    return {name: (value.sum(), len(value)) for name, value in values.items()}
