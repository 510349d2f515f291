"""What the routers of a model on transformers' layers allow."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Routers:
    has_logits: bool = False  # from one linear map with an output for each expert
    top_k: int | None = None  # if the choice is one top-k over the experts, which a recorded one can replace
    by_softmax: bool = False  # the experts' weights come from a softmax, before or after the choice
