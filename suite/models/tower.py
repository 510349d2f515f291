"""What a model has for images: the tower that encodes them, and the aligner that fits the result to its layers."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

# By ms-swift's names.
ModelPart = Literal["vit", "aligner", "llm"]

# A field that the suite adds to a config, and never saves. With it, the model is built with its tower.
WITH_TOWER = "hetsuite_with_tower"
PROCESSOR_FILES = "*processor_config.json"
PATCHES_PER_CALL = 16_384  # of the tower, unless one image has more
ALIGNER = re.compile("merger|projector|connector")


@dataclass(frozen=True, kw_only=True)
class Tower:
    paths: tuple[str, ...]  # of its and the aligner's modules in transformers' model
    parameters: int  # with the aligner's
    aligner_parameters: int
    layers: int
    hidden: int
    ffn: int
    patch_size: int  # the pixels along a patch's side
    patches_per_token: int
    image_token: int  # what transformers and vLLM have where the suite has an image's mark
    deepstack: int  # the first layers, after each of which further features are added
    two_way: bool  # an image's tokens all see each other

    # Of the run, and not of the config.
    folder: str = ""  # which holds the processor
    processor_kwargs: dict[str, Any] = field(default_factory=dict, hash=False)
    frozen: tuple[ModelPart, ...] = ()

    def part_of(self, name: str) -> ModelPart:
        """Of a module or a tensor, by its name in transformers' model."""
        if not any(f"{name}.".startswith(f"{path}.") for path in self.paths):
            return "llm"
        return "aligner" if ALIGNER.search(name) else "vit"


def with_tower(fields: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Without a processor, a model can be shown no image."""
    if "vision_config" in fields and any(folder.glob(PROCESSOR_FILES)):
        return fields | {WITH_TOWER: True}
    return fields
