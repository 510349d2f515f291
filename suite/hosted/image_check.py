"""Proving, on a shrunken copy of a model, that images in a packed row give transformers' logits and gradients."""

import inspect
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from suite.batch.groups import Branch, Group, Image
from suite.hosted.build import decoder_layers, tower_modules, tower_names
from suite.hosted.check import random_model, shallow_copy
from suite.hosted.compare import Outputs, outputs_of, staged_outputs
from suite.hosted.context import UnsupportedBlock
from suite.hosted.pixels import Inputs
from suite.hosted.shrink import ORDINARY_TOKENS, shrink
from suite.models.tower import ALIGNER, Tower
from suite.models.verdict import Verdict

_GRIDS = (2, 3), (2, 3), (4, 1)  # the first two differ only in their pixels


def check_images(model: Any, verdict: Verdict) -> tuple[Tower, Verdict]:
    """For a meta model that has passed the check on text. It raises if images would not be exact."""
    if not verdict.packed:
        raise UnsupportedBlock("it runs one sequence at a time")
    vision = model.config.vision_config
    deepstack = len(getattr(vision, "deepstack_visual_indexes", None) or ())
    reason = f"the tower's features are added to the output of each of the first {deepstack} layers"
    verdict = replace(verdict, refused_cuts=dict.fromkeys(range(1, deepstack), reason) | verdict.refused_cuts)

    reference = shallow_copy(random_model(shrink(model.config)))
    pixels = dict(_random_images(reference))
    groups = _groups(list(pixels))
    expected = _reference_outputs(reference, groups, pixels)
    cuts = [] if verdict.refused_cuts.keys() - range(deepstack) else [len(decoder_layers(reference)) - 1]
    small = Verdict(logits=verdict.logits)
    for two_way in (False, True):
        outputs = staged_outputs(reference, groups, small, cuts, pixels.__getitem__, two_way)
        if (problem := outputs.difference_from(expected)) is None:
            break
    else:
        raise UnsupportedBlock(f"with images on a packed row, {problem}")

    names = tower_names(model)
    reached = set(map(_in_any_layer, expected.gradients))
    parameters = {name: parameter for name, parameter in model.named_parameters() if name in names}
    unreached = [name for name in parameters if _in_any_layer(name) not in reached]
    tower = Tower(
        paths=tuple(tower_modules(model)),
        parameters=sum(parameter.numel() for parameter in parameters.values()),
        aligner_parameters=sum(parameter.numel() for name, parameter in parameters.items() if ALIGNER.search(name)),
        layers=getattr(vision, "depth", None) or vision.num_hidden_layers,
        hidden=vision.hidden_size,
        ffn=vision.intermediate_size,
        patch_size=vision.patch_size,
        patches_per_token=_patches_per_token(model.config),
        image_token=model.config.image_token_id,
        deepstack=deepstack,
        two_way=two_way,
    )
    return tower, replace(verdict, untrained=(*verdict.untrained, *unreached))


def _in_any_layer(name: str) -> str:
    return re.sub(r"\.\d+\.", ".N.", name)


def _patches_per_token(config: Any) -> int:
    vision = config.vision_config
    if side := getattr(vision, "spatial_merge_size", None) or getattr(config, "scale_factor", None):
        return side**2
    patches = (vision.image_size // vision.patch_size) ** 2
    return patches // getattr(config, "mm_tokens_per_image", patches)


def _random_images(model: Any) -> Iterator[tuple[Image, Inputs]]:
    """In the form that the tower's arguments show: a list of patches, tiles, or one square."""
    vision = model.config.vision_config
    arguments = inspect.signature(model.base_model.get_image_features).parameters
    for number, grid in enumerate(_GRIDS):
        if "image_grid_thw" in arguments:
            shape = [1, *(side * vision.spatial_merge_size for side in grid)]
            patch = vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
            inputs = {"pixel_values": torch.randn(math.prod(shape), patch), "image_grid_thw": torch.tensor([shape])}
            tokens = math.prod(grid)
        else:
            tiles = (1, 1) if "pixel_attention_mask" in arguments else (1,)
            inputs = {"pixel_values": torch.randn(*tiles, vision.num_channels, vision.image_size, vision.image_size)}
            tokens = (vision.image_size // vision.patch_size) ** 2 // _patches_per_token(model.config)
        yield Image("", f"{2 * number:08x}", (0, 0), tokens, 0, grid if "image_grid_thw" in inputs else None), inputs


def _groups(images: list[Image]) -> list[Group]:
    """Equal text with different images, two images in a prompt, and text alone."""
    random = np.random.default_rng(0)

    def draw(size: int) -> list[int]:
        return random.integers(ORDINARY_TOKENS.start, ORDINARY_TOKENS.stop, size).tolist()

    stem, between = draw(17), draw(2)

    def group(*shown: Image) -> Group:
        prefix = stem + [token for image in shown for token in [image.mark] * image.tokens + between]
        branches = [Branch(np.array(draw(size), np.int32), np.ones(size, bool)) for size in (3, 6)]
        return Group(np.array(prefix, np.int32), branches, images=shown)

    return [group(images[0]), group(), group(images[1]), group(images[2], images[0])]


def _reference_outputs(model: Any, groups: Sequence[Group], pixels: dict[Image, Inputs]) -> Outputs:
    logits = []
    for group in groups:
        for branch in group.branches:
            tokens = torch.from_numpy(np.concatenate([group.prefix, branch.tokens])).long()[None]
            arguments = _model_arguments(model, tokens, [pixels[image] for image in group.images])
            logits.append(model(**arguments, use_cache=False).logits[0, len(group.prefix) - 1 : -1])
    return outputs_of(torch.cat(logits), groups, dict(model.named_parameters()))


def _model_arguments(model: Any, tokens: Tensor, images: list[Inputs]) -> dict[str, Tensor]:
    """What transformers' own forward pass takes for one sequence, as its processor would give it."""
    if not images:
        return {"input_ids": tokens}
    arguments = {"input_ids": tokens.where(tokens >= 0, model.config.image_token_id)}
    for name, first in images[0].items():
        arguments[name] = torch.cat([inputs[name] for inputs in images], dim=1 if first.dim() == 5 else 0)
    taken = inspect.signature(model.forward).parameters
    return arguments | {name: (tokens < 0).int() for name in ("mm_token_type_ids", "token_type_ids") if name in taken}
