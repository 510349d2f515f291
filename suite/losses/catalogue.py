"""The losses that a worker can be asked to compute."""

from suite.losses.distillation import DistillationLoss
from suite.losses.embedding import CachedGradient, PairLoss
from suite.losses.likelihood import CrossEntropy
from suite.losses.policy import ClippedPolicyLoss, ClippedValueLoss
from suite.losses.preference import DpoLoss, KtoLoss, RewardModelLoss
from suite.losses.ranking import RankingLoss

AnyLoss = (
    CrossEntropy
    | DpoLoss
    | KtoLoss
    | RewardModelLoss
    | RankingLoss
    | PairLoss
    | CachedGradient
    | ClippedPolicyLoss
    | ClippedValueLoss
    | DistillationLoss
)
