"""Running a model's tower once on each of a row's images, and handing the result to its layers."""

import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from suite.batch.groups import Image
from suite.batch.image_places import RowImages
from suite.common import heartbeat
from suite.common.errors import ConfigError
from suite.device.device import Device
from suite.device.kernels import copy_rows
from suite.hosted.build import tower_modules
from suite.hosted.pixels import Inputs, PixelLoader
from suite.models.tower import PATCHES_PER_CALL


@dataclass(frozen=True)
class ImageFeatures:
    places: Tensor  # among this rank's tokens, ascending
    embeddings: Tensor  # [places, hidden]
    deepstack: list[Tensor]  # likewise, to be added after each of the first layers

    def for_decoder(self, embeddings: Tensor) -> dict[str, Any]:
        """The decoder's arguments, from the [1, tokens, hidden] that it would be given for text."""
        arguments: dict[str, Any] = {"inputs_embeds": embeddings.index_copy(1, self.places, self.embeddings[None])}
        if self.deepstack:
            mask = embeddings.new_zeros(embeddings.shape[:2], dtype=torch.bool).index_fill_(1, self.places, True)
            arguments |= {"visual_pos_masks": mask, "deepstack_visual_embeds": self.deepstack}
        return arguments


class ImageEncoder:
    """The tower is whole on each rank and holds no collective, so ranks need not have the same images, or any."""

    def __init__(self, model: Any, load: Callable[[Image], Inputs], device: Device) -> None:
        """`model` is that of a first stage."""
        self.loader = PixelLoader(load)
        self.modules = nn.ModuleList(tower_modules(model).values())
        self._encode = model.base_model.get_image_features
        self._arguments = inspect.signature(self._encode).parameters
        self._device = device
        self._copies = 1
        for module in self.modules.modules():
            if isinstance(module, PreTrainedModel) and module._supports_sdpa:
                module.config._attn_implementation_internal = "sdpa"
            if isinstance(module, GradientCheckpointingLayer):
                module.forward = functools.partial(_recomputed, module.forward)

    def average_gradients(self, copies: int) -> None:
        """Among the ranks that encode the same images. On a GPU, their copies would otherwise drift apart."""
        self._copies = copies
        for parameter in self.modules.parameters():
            parameter.partial_gradient = copies > 1  # type: ignore[attr-defined]

    def features(self, images: RowImages | None, own: range) -> ImageFeatures | None:
        """For the stretch `own` of the row."""
        if images is None or not (needed := images.within(own)):
            return None
        sizes = [images.distinct[number].tokens for number in needed]
        firsts = dict(zip(needed, np.cumsum([0, *sizes]), strict=False))
        placed = [each for each in images.placed if each.number in firsts]
        places = np.concatenate([each.places for each in placed])
        rows = np.concatenate([firsts[each.number] + np.arange(len(each.places)) for each in placed])
        mine = (places >= own.start) & (places < own.stop)

        calls = [self._run(batch) for batch in self._batches([images.distinct[number] for number in needed])]
        index = self._device.put(rows[mine])
        embeddings, *deepstack = (copy_rows(torch.cat(level), index) for level in zip(*calls, strict=True))
        for level in (embeddings, *deepstack):
            if level.requires_grad and self._copies > 1:
                level.register_hook(lambda gradient: gradient / self._copies)
        return ImageFeatures(self._device.put(places[mine] - own.start), embeddings, deepstack)

    def encode(self, inputs: Inputs) -> list[Tensor]:
        """The embeddings and then any deepstack features, each as [tokens, hidden]."""
        dtype = next(self.modules.parameters()).dtype
        given = {name: tensor.to(self._device.handle) for name, tensor in inputs.items() if name in self._arguments}
        output = self._encode(**given | {"pixel_values": given["pixel_values"].to(dtype)}, return_dict=True)
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        return [torch.cat([part.flatten(0, -2) for part in tree_leaves(level)]).to(dtype) for level in levels]

    def _batches(self, images: list[Image]) -> Iterator[list[tuple[Image, Inputs]]]:
        """Neighbours whose inputs can be joined."""
        batch: list[tuple[Image, Inputs]] = []
        for image in images:
            inputs = {name: tensor for name, tensor in self.loader.take(image).items() if name in self._arguments}
            patches = image.patches + sum(each.patches for each, _ in batch)
            if batch and (patches > PATCHES_PER_CALL or _inner_shapes(inputs) != _inner_shapes(batch[0][1])):
                yield batch
                batch = []
            batch.append((image, inputs))
        yield batch

    def _run(self, batch: list[tuple[Image, Inputs]]) -> list[Tensor]:
        heartbeat.beat()
        images, inputs = zip(*batch, strict=True)
        levels = self.encode({name: torch.cat([each[name] for each in inputs]) for name in inputs[0]})
        if len(levels[0]) != (tokens := sum(image.tokens for image in images)):
            problem = f"A model makes {len(levels[0])} tokens of images such as {images[0].path}, and `model` {tokens}"
            raise ConfigError(f"{problem}. Choose models whose image processors have the same settings.")
        return levels


def _inner_shapes(inputs: Inputs) -> list[torch.Size]:
    return [tensor.shape[1:] for tensor in inputs.values()]


def _recomputed(forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """A tower computes many patches for each token, so backward repeats its layers whatever the layout says."""
    if not torch.is_grad_enabled():
        return forward(*arguments, **keywords)
    return checkpoint(forward, *arguments, use_reentrant=False, **keywords)
