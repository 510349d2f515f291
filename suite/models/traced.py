"""The architecture of a model that runs on transformers' own layers, as suite/hosted/trace.py finds it."""

import functools
import math
from dataclasses import dataclass

from suite.models.architecture import SCORE_HEAD, Architecture, Head, Shapes
from suite.models.cache_shape import CacheShape
from suite.models.held import HeldTensor
from suite.models.layer_costs import LayerMemory, LayerWork
from suite.models.routers import Routers
from suite.models.splits import Splits
from suite.models.verdict import LogitTransform, Verdict


@dataclass(frozen=True, kw_only=True)
class TracedArchitecture(Architecture):
    config: str  # config.json's fields with the run's changes, as JSON
    verdict: Verdict
    classes: dict[str, str]  # transformers' class for each kind of head that it has one for
    splits: Splits
    weights: Shapes  # of the causal language model, as its files name them
    held: dict[str, HeldTensor]  # by their names in transformers' model
    rope_types: frozenset[str]
    routers: Routers
    cache: CacheShape
    work: list[LayerWork]
    layer_memory: list[LayerMemory]
    outer_parameters: int  # those that are in no layer, without the table's and the head's

    def __hash__(self) -> int:
        return hash(self.config)

    @property
    def logits(self) -> LogitTransform:
        return self.verdict.logits

    @property
    def cache_shape(self) -> CacheShape:
        return self.cache

    @property
    def layer_work(self) -> list[LayerWork]:
        return self.work

    @property
    def notices(self) -> list[str]:
        notices = [self.verdict.notice] if self.verdict.notice else []
        if any(layer.rough for layer in self.layer_memory):
            notices.append("Its layers cannot be traced without their weights, so the memory estimate is rough.")
        return notices

    @property
    def frozen_weights(self) -> set[str]:
        return {weight for name, tensor in self.held.items() if self.is_frozen(name) for weight in tensor.stored}

    @property
    def tower_weights(self) -> set[str]:
        """With the aligner's, by their names in the files."""
        held = [tensor for name, tensor in self.held.items() if self.tower and self.tower.part_of(name) != "llm"]
        return {weight for tensor in held for weight in tensor.stored}

    def shapes(self, head: Head = "lm") -> Shapes:
        shapes = dict(self.weights)
        if head != "lm" or self.tied:
            del shapes[self.head_name]
        if head != "lm" and self.verdict.logits.bias_name:
            del shapes[self.verdict.logits.bias_name]
        return shapes | ({SCORE_HEAD: (1, self.hidden)} if head == "score" else {})

    @functools.cached_property
    def parameters(self) -> int:
        return sum(map(math.prod, self.shapes().values()))
