"""Next-token prediction."""

from torch import Tensor

from suite.batch.groups import Group, scored_tokens
from suite.losses.loss import Loss, NoTargets, Outputs, Sums


class CrossEntropy(Loss, frozen=True):
    """The mean negative log-probability of the step's scored tokens."""

    @property
    def per_token(self) -> bool:
        return True

    def denominator(self, groups: list[Group]) -> float:
        return scored_tokens(groups)

    def __call__(self, outputs: Outputs, targets: NoTargets) -> tuple[Tensor, Sums]:
        return -outputs.values.sum(), {}
