"""Losses on a query's list of documents. Lists of any lengths share a microbatch without padding."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Generic

import torch
import torch.nn.functional as F
from torch import Tensor

from suite.batch.groups import Group, branches
from suite.losses.loss import HeadSpec, Loss, Outputs, Sums, T, Targets


@dataclass(frozen=True)
class RankingTargets(Targets, Generic[T]):
    relevant: T  # 1 or 0; a list's relevant documents come first


class RankingLoss(Loss, frozen=True):
    """Pointwise: binary cross-entropy, a mean over documents.
    Listwise: each relevant document against its list's irrelevant ones, a mean per list, then over lists.
    """

    targets: ClassVar[Any] = RankingTargets
    whole_groups: ClassVar[bool] = True

    listwise: bool
    temperature: float
    tokens: tuple[int, ...]  # yes and no, where their logits give the score

    @property
    def head_spec(self) -> HeadSpec:
        return HeadSpec("contrast", tokens=self.tokens) if self.tokens else HeadSpec("score")

    def denominator(self, groups: list[Group]) -> float:
        return len(groups if self.listwise else branches(groups))

    def __call__(self, outputs: Outputs, targets: RankingTargets[Tensor]) -> tuple[Tensor, Sums]:
        scores, relevant = outputs.values, targets.relevant
        same = outputs.group[:, None] == outputs.group  # [documents, documents]
        metrics = _ranking_metrics(scores.detach(), relevant, same, outputs.groups)
        if not self.listwise:
            return F.binary_cross_entropy_with_logits(scores, relevant, reduction="sum"), metrics
        scores = scores / self.temperature
        rivals = (same & (relevant == 0)) | torch.eye(len(scores), dtype=torch.bool, device=scores.device)
        losses = torch.where(rivals, scores, -math.inf).logsumexp(1) - scores
        return (losses * relevant / (same * relevant).sum(1).clamp(min=1)).sum(), metrics


def _ranking_metrics(scores: Tensor, relevant: Tensor, same: Tensor, lists: int) -> Sums:
    earlier = torch.ones_like(same).tril(-1)
    # A tie goes to the later document, so a model that scores all alike ranks the relevant ones last.
    ahead = same & ((scores > scores[:, None]) | ((scores == scores[:, None]) & earlier.T))
    ranks, ideal_ranks = ahead.sum(1) + 1, (same & earlier).sum(1) + 1
    first = relevant * ((ahead * relevant).sum(1) == 0)
    ideal = (same * (relevant / (ideal_ranks + 1).log2())).sum(1).clamp(min=1)
    return {"mrr": ((first / ranks).sum(), lists), "ndcg": ((relevant / (ranks + 1).log2() / ideal).sum(), lists)}
