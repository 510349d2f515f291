"""The losses that a worker can be asked to compute."""

from suite.losses.distillation import DistillationLoss
from suite.losses.embedding import PairLoss, Replay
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
    | Replay
    | ClippedPolicyLoss
    | ClippedValueLoss
    | DistillationLoss
)
