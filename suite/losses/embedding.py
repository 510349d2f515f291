"""Losses on unit vectors. A row's vectors are its query, its positive, and then its hard negatives."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Generic

import torch
import torch.nn.functional as F
from torch import Tensor

from suite.batch.groups import Array, Group, text_numbers
from suite.losses.loss import HeadSpec, Loss, Outputs, Sums, T, Targets


@dataclass(frozen=True)
class InfoNce:
    """The sum over a batch's queries. It sees every vector at once; `CachedGradient` carries it into the model."""

    temperature: float
    in_batch: bool

    def __call__(self, vectors: Tensor, sizes: Tensor, texts: Tensor) -> Tensor:
        """`sizes` counts each row's vectors; `texts` gives equal numbers to equal texts."""
        queries, places = sizes.cumsum(0) - sizes, torch.arange(len(vectors))
        rows = torch.arange(len(sizes))
        positives = queries + 1
        negatives = ~torch.isin(places, queries) & (texts != texts[positives, None])
        if not self.in_batch:
            negatives &= rows.repeat_interleave(sizes) == rows[:, None]
        scores = vectors[queries] @ vectors.T / self.temperature
        candidates = negatives | (places == positives[:, None])
        return F.cross_entropy(scores.masked_fill(~candidates, -math.inf), positives, reduction="sum")

    def with_gradient(self, vectors: Array, groups: list[Group]) -> tuple[float, Array]:
        """The loss of the groups' vectors, and its gradient as `GradientTargets` takes it."""
        leaf = torch.from_numpy(vectors).requires_grad_()
        sizes = torch.tensor([len(group.branches) for group in groups])
        loss = self(leaf, sizes, torch.from_numpy(text_numbers(groups)))
        (gradient,) = torch.autograd.grad(loss, leaf)
        return loss.item(), gradient.numpy()[:, None]


class _OnVectors(Loss, frozen=True):
    @property
    def head_spec(self) -> HeadSpec:
        return HeadSpec("embedding")


@dataclass(frozen=True)
class GradientTargets(Targets, Generic[T]):
    gradient: T  # [1, hidden] per sequence


class CachedGradient(_OnVectors, frozen=True):
    """A stand-in whose gradient with respect to the vectors is the given one, as in GradCache."""

    targets: ClassVar[Any] = GradientTargets

    def __call__(self, outputs: Outputs, targets: GradientTargets[Tensor]) -> tuple[Tensor, Sums]:
        return (outputs.values * targets.gradient).sum(), {}


@dataclass(frozen=True)
class PairTargets(Targets, Generic[T]):
    similarity: T  # the pair's label, for both its texts


class PairLoss(_OnVectors, frozen=True):
    """The squared error of the cosine; or, with a margin, the contrastive loss on the cosine distance."""

    targets: ClassVar[Any] = PairTargets
    whole_groups: ClassVar[bool] = True

    margin: float | None

    def __call__(self, outputs: Outputs, targets: PairTargets[Tensor]) -> tuple[Tensor, Sums]:
        cosines, labels = (outputs.values[0::2] * outputs.values[1::2]).sum(-1), targets.similarity[0::2]
        if self.margin is None:
            return (cosines - labels).square().sum(), {}
        distances = 1 - cosines
        return (labels * distances.square() + (1 - labels) * F.relu(self.margin - distances).square()).sum() / 2, {}
