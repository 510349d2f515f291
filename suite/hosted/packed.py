"""The context of a packed row with shared prefixes."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from suite.batch.microbatch import Microbatch
from suite.device import kernels
from suite.device.device import Device
from suite.hosted.context import AttentionSpec
from suite.hosted.image_attention import TwoWayImages
from suite.hosted.prefix_tree import PrefixTree


class PackedContext:
    def __init__(self, batch: Microbatch, device: Device, keeps_copies: bool = True, two_way: bool = False) -> None:
        """Without `keeps_copies`, backward copies each prefix's keys and values for its branches again.

        With `two_way`, an image's tokens all see each other.
        """
        self.keeps_copies = keeps_copies
        self.routing: Any = None
        self.tree = PrefixTree(batch, device)
        self.sequence_lengths = self.tree.longest_sequences()
        self.tokens = device.put(batch.tokens)[None]
        self.positions = device.put(batch.positions)[None]
        self.segments = kernels.Segments.of(batch, device)
        images = batch.images
        if images and images.positions is not None:
            self.positions = device.put(images.positions)[:, None]
        self._two_way = TwoWayImages(images, device) if images and two_way else None

    def attend(self, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        width = kernels.round_up(max(q.size(-1), v.size(-1)), 8)  # the fused kernels take one width for all three
        out = kernels.attention(
            _padded(q, width),
            _padded(k, width),
            _padded(v, width),
            self.segments,
            spec.window,
            self.keeps_copies,
            scale=spec.scale,
            sinks=spec.sinks,
            softcap=spec.softcap,
        )
        out = out[..., : v.size(-1)]
        return self._two_way.attend(spec, q, k, v, out) if self._two_way else out

    def convolve(self, layer: int, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self.tree.convolve(x, weight, bias)

    def scan(self, layer: int, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
        return self.tree.scan(q, k, v, decay, beta)[0]

    def mix(self, layer: int, mixer: nn.Module, run: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        """Right for any causal block, which so pays for a prefix once per branch."""
        if self.segments.key_index is not None:
            hidden = kernels.copy_rows(hidden[0], self.segments.key_index)[None]
        parts = zip(hidden.split(self.segments.key_lengths, dim=1), self.segments.query_lengths, strict=True)
        return torch.cat([run(history)[:, -own:] for history, own in parts], dim=1)


def _padded(x: Tensor, width: int) -> Tensor:
    """Contiguous too, since a view would keep all of a fused projection's output."""
    return F.pad(x, (0, width - x.size(-1))).contiguous() if x.size(-1) < width else x.contiguous()
