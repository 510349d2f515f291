"""Attention in which an image's tokens also see the rest of that image."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from suite.batch.image_places import RowImages
from suite.device.device import Device
from suite.hosted.context import AttentionSpec, UnsupportedBlock


class TwoWayImages:
    """No fused kernel takes such a mask. So the whole row is attended causally, and these tokens once more."""

    def __init__(self, images: RowImages, device: Device) -> None:
        self._places = device.put(np.concatenate([placed.places for placed in images.placed]))
        self._keys: list[Tensor] = []
        self._sizes: list[int] = []
        for placed in images.placed:
            # Text may stand between an image's crops. Each then sees itself and what precedes it.
            for block in np.split(placed.places, np.flatnonzero(np.diff(placed.places) > 1) + 1):
                self._keys.append(device.put(placed.keys[placed.keys <= block[-1]]))
                self._sizes.append(len(block))

    def attend(self, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor, causal: Tensor) -> Tensor:
        """All are [tokens, heads, dim]."""
        if spec.softcap or spec.sinks is not None:
            raise UnsupportedBlock("its attention within an image has sinks or a soft cap")
        outs = []
        for queries, keys in zip(q.index_select(0, self._places).split(self._sizes), self._keys, strict=True):
            mask = None
            if spec.window and len(keys) > spec.window:
                keys = keys[-(len(queries) + spec.window - 1) :]
                columns = torch.arange(len(keys), device=q.device)
                mask = columns[-len(queries) :, None] - columns < spec.window
            seen = (x.index_select(0, keys).repeat_interleave(q.size(1) // x.size(1), dim=1) for x in (k, v))
            query, key, value = (x.transpose(0, 1)[None] for x in (queries, *seen))
            outs.append(F.scaled_dot_product_attention(query, key, value, mask, scale=spec.scale)[0].transpose(0, 1))
        return causal.index_copy(0, self._places, torch.cat(outs))
