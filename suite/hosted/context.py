"""What the blocks of a hosted model ask of their caller. The trainer and the sampler each answer in their own way."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor, nn


@dataclass(frozen=True)
class AttentionSpec:
    """How one layer attends."""

    layer: int
    scale: float
    window: int | None = None  # how many keys a token sees, itself included
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads]: a logit beside each head's keys, which takes a share of the softmax


class Context(Protocol):
    """The tokens of one forward pass, which lie in one row, and what each of them follows."""

    tokens: Tensor  # [1, tokens]
    positions: Tensor  # [1, tokens]

    def attend(self, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Causal attention over [tokens, heads, dim]. Values may be narrower than keys."""

    def mix(self, layer: int, mixer: nn.Module, run: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        """A recurrent block's output for [1, tokens, hidden]. `run` computes it for one whole sequence."""


class Binding:
    """One per hosted model. Its blocks find the present context here, since not every family passes keywords on."""

    context: Context
