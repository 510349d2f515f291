"""The context of one stretch of a row. Its blocks swap their tokens for heads with the ranks that hold the others."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from suite.hosted.context import AttentionSpec, Context, UnsupportedBlock
from suite.hosted.ranks import Ranks


class StretchContext:
    def __init__(self, whole: Context, ranks: Ranks) -> None:
        self._whole, self._ranks = whole, ranks
        count = whole.tokens.size(1)
        own = ranks.own(count)
        self.tokens = whole.tokens[:, own.start : own.stop]
        self.positions = whole.positions[..., own.start : own.stop]
        self.sequence_lengths = np.broadcast_to(whole.sequence_lengths, count)[own.start : own.stop].copy()
        self.routing: Any = None

    def attend(self, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        spec = dataclasses.replace(spec, sinks=None if spec.sinks is None else self._own(spec.sinks), latent=None)
        k, v = (self._divisible(x, q.size(1)) for x in (k, v))
        return self._to_stretch(self._whole.attend(spec, *map(self._to_heads, (q, k, v))))

    def convolve(self, layer: int, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        bias = None if bias is None else self._own(bias)
        return self._to_stretch(self._whole.convolve(layer, self._to_heads(x), self._own(weight), bias))

    def scan(self, layer: int, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
        q, k = (self._divisible(x, v.size(1)) for x in (q, k))
        return self._to_stretch(self._whole.scan(layer, *map(self._to_heads, (q, k, v, decay, beta))))

    def mix(self, layer: int, mixer: nn.Module, run: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        raise UnsupportedBlock(f"its {type(mixer).__name__} needs all of a sequence's tokens on one rank")

    def _own(self, by_head: Tensor) -> Tensor:
        return by_head.chunk(self._ranks.size)[self._ranks.rank]

    def _divisible(self, grouped: Tensor, heads: int) -> Tensor:
        if grouped.size(1) % self._ranks.size == 0:
            return grouped
        return grouped.repeat_interleave(heads // grouped.size(1), dim=1)

    def _to_heads(self, x: Tensor) -> Tensor:
        """From this rank's tokens with all heads, to all tokens with this rank's heads."""
        return self._ranks.exchange(torch.cat(x.chunk(self._ranks.size, dim=1)))

    def _to_stretch(self, x: Tensor) -> Tensor:
        return torch.cat(self._ranks.exchange(x).chunk(self._ranks.size), dim=1)
