"""What the blocks of a hosted model ask of their caller. The trainer and the sampler each answer in their own way."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from suite.batch.groups import Array


class UnsupportedBlock(Exception):
    """A block asked for something that no context computes exactly. The text says what."""


@dataclass(frozen=True)
class Latent:
    """What multi-head latent attention expands its keys and values from. A cache need hold nothing else.

    Attention from `queries(q)` to `keys` and `values`, then `output`, equals attention over the expanded ones.
    """

    values: Tensor  # [tokens, 1, rank]
    rotated: Tensor  # [tokens, 1, dim]: the end of every head's key, which carries the position
    expansion: Any  # the linear layer from `values` to each head's key and value, with its adapter as `lora`
    widths: tuple[int, int]  # of those two

    @property
    def keys(self) -> Tensor:
        """They begin with the values."""
        return torch.cat([self.values, self.rotated], dim=-1)

    def queries(self, q: Tensor) -> Tensor:
        plain, rotated = q.split([self.widths[0], self.rotated.size(-1)], dim=-1)
        absorbed = torch.einsum("thd,hdr->thr", plain, self._by_head(self.expansion.weight)[0])
        if lora := getattr(self.expansion, "lora", None):  # merging in 16 bits would round updates away
            inner = torch.einsum("thd,hdr->thr", plain, self._by_head(lora.up)[0]) * lora.scale
            absorbed = absorbed + inner @ lora.down
        return torch.cat([absorbed, rotated], dim=-1)

    def output(self, attended: Tensor) -> Tensor:
        out = torch.einsum("thr,hdr->thd", attended, self._by_head(self.expansion.weight)[1])
        if lora := getattr(self.expansion, "lora", None):
            inner = attended @ lora.down.T * lora.scale
            out = out + torch.einsum("thr,hdr->thd", inner, self._by_head(lora.up)[1])
        return out

    def _by_head(self, matrix: Tensor) -> tuple[Tensor, ...]:
        """The rows that give the keys and those that give the values, each as [heads, dim, columns]."""
        return matrix.unflatten(0, (-1, sum(self.widths))).split(list(self.widths), dim=1)


@dataclass(frozen=True)
class AttentionSpec:
    """How one layer attends."""

    layer: int
    scale: float
    window: int | None = None  # how many keys a token sees, itself included
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads]: a logit beside each head's keys, which takes a share of the softmax
    latent: Latent | None = None


class Context(Protocol):
    """The tokens of one forward pass, which lie in one row, and what each of them follows."""

    tokens: Tensor  # [1, tokens]
    positions: Tensor  # [1, tokens]
    sequence_lengths: Array  # on the host, for each token or one for all. LongRoPE and dynamic RoPE depend on it.
    routing: Any  # what the routers replay or record, or None

    def attend(self, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Causal attention over [tokens, heads, dim]. Values may be narrower than keys."""

    def convolve(self, layer: int, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Each channel of [tokens, channels] on its own. The last column of `weight` is for the token itself."""

    def scan(self, layer: int, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
        """The gated delta rule: see `suite.device.delta_rule`."""

    def mix(self, layer: int, mixer: nn.Module, run: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        """Any other recurrent block's output for [1, tokens, hidden]. `run` computes it for one whole sequence."""


class Binding:
    """One per hosted model. Its blocks find the present context here, since not every family passes keywords on."""

    context: Context
