"""The context of a packed row with shared prefixes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from suite.batch.microbatch import Microbatch
from suite.device import kernels
from suite.device.device import Device
from suite.hosted.context import AttentionSpec
from suite.hosted.prefix_tree import PrefixTree


class PackedContext:
    def __init__(self, batch: Microbatch, device: Device, keeps_copies: bool = True) -> None:
        """Without `keeps_copies`, backward copies each prefix's keys and values for its branches again."""
        self.keeps_copies = keeps_copies
        self.routing: Any = None
        self.tree = PrefixTree(batch, device)
        self.sequence_lengths = self.tree.longest_in_tree(batch.positions + 1, np.arange(len(batch.tokens)))
        self.tokens = device.put(batch.tokens)[None]
        self.positions = device.put(batch.positions)[None]
        self.segments = kernels.Segments.of(batch, device)
        places = np.arange(len(batch.tokens)) if batch.key_index is None else batch.key_index
        self.histories = device.put(places).split(self.segments.key_lengths)  # of each segment: its prefix, then itself

    def attend(self, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if spec.softcap or spec.sinks is not None:
            parts = zip(q.split(self.segments.query_lengths), self.histories, strict=True)
            return torch.cat([_written_out(spec, own, k[seen], v[seen]) for own, seen in parts])
        q = q * (spec.scale * q.size(-1) ** 0.5)
        padded = F.pad(v, (0, q.size(-1) - v.size(-1)))
        return kernels.attention(q, k, padded, self.segments, spec.window, self.keeps_copies)[..., : v.size(-1)]

    def convolve(self, layer: int, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self.tree.convolve(x, weight, bias)

    def scan(self, layer: int, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
        return self.tree.scan(q, k, v, decay, beta)[0]

    def mix(self, layer: int, mixer: nn.Module, run: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        """Right for any causal block, which so pays for a prefix once per branch."""
        parts = zip(self.histories, self.segments.query_lengths, strict=True)
        return torch.cat([run(hidden[:, seen])[:, -own:] for seen, own in parts], dim=1)


def _written_out(spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), dim=1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.float(), k.float()) * spec.scale
    if spec.softcap:
        scores = spec.softcap * torch.tanh(scores / spec.softcap)
    places = torch.arange(len(k), device=k.device)
    behind = places[-len(q) :, None] - places
    scores = scores.masked_fill((behind < 0) | (behind >= (spec.window or len(k))), -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if spec.sinks is not None:
        total = torch.logaddexp(total, spec.sinks.float()[:, None, None])
    return torch.einsum("hqk,khd->qhd", (scores - total).exp().to(v.dtype), v)
