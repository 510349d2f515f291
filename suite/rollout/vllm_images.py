"""Prompts with images for vLLM, as its own processor would leave them. So it gets the trainer's tokens and pixels."""

from typing import Any

import numpy as np
import torch

from suite.batch.groups import Image
from suite.data.image_processor import ImageProcessor
from suite.hosted.pixels import PixelLoader
from suite.models.tower import Tower
from suite.rollout.prompts import lay_out_prompts
from suite.rpc.messages import Request


class ImagePrompts:
    def __init__(self, tower: Tower, dtype: torch.dtype) -> None:
        self.loader = PixelLoader(ImageProcessor(tower).inputs)
        self._token = tower.image_token
        self._dtype = dtype

    def prompt(self, request: Request) -> dict[str, Any]:
        from vllm.multimodal.inputs import MultiModalKwargsItems, PlaceholderRange

        images = lay_out_prompts([request]).images
        assert images
        items = {number: self._item(images.distinct[number]) for number in images.within(range(len(request.prompt)))}
        ranges = []
        for placed in images.placed:
            span = np.arange(placed.places[0], placed.places[-1] + 1)  # text may stand between an image's tiles
            is_embed = torch.from_numpy(np.isin(span, placed.places)) if len(span) > len(placed.places) else None
            ranges.append(PlaceholderRange(offset=int(span[0]), length=len(span), is_embed=is_embed))
        return {
            "type": "multimodal",
            "prompt_token_ids": np.where(request.prompt < 0, self._token, request.prompt).tolist(),
            "mm_kwargs": MultiModalKwargsItems({"image": [items[placed.number] for placed in images.placed]}),
            # Its prefix cache and its cache of features compare these.
            "mm_hashes": {"image": [str(images.distinct[placed.number].identity) for placed in images.placed]},
            "mm_placeholders": {"image": ranges},
        }

    def _item(self, image: Image) -> Any:
        """An image is a list of patches with their grid, or a list of tiles."""
        from vllm.multimodal.inputs import MultiModalFieldConfig, MultiModalKwargsItems

        inputs = self.loader.take(image)
        if "image_grid_thw" in inputs:
            lists = {"pixel_values": inputs["pixel_values"]}
            shape = {"image_grid_thw": inputs["image_grid_thw"]}
        else:
            lists = {"pixel_values": inputs["pixel_values"].flatten(0, -4)}
            if "pixel_attention_mask" in inputs:
                lists["pixel_attention_mask"] = inputs["pixel_attention_mask"].flatten(0, -3).bool()
            shape = {"num_patches": torch.tensor([len(lists["pixel_values"])])}
        lists["pixel_values"] = lists["pixel_values"].to(self._dtype)
        sizes = torch.tensor([len(lists["pixel_values"])])
        fields = dict.fromkeys(lists, MultiModalFieldConfig.flat_from_sizes("image", sizes))
        fields |= dict.fromkeys(shape, MultiModalFieldConfig.batched("image", keep_on_cpu=True))
        return MultiModalKwargsItems.from_hf_inputs(lists | shape, fields)["image"][0]
