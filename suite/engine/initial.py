"""Start values of the weights that a pretrained model lacks: LoRA's factors and a score head."""

import zlib

import torch
from torch import Tensor

from suite.models.architecture import SCORE_HEAD


def initial_weight(name: str, shape: tuple[int, ...], seed: int) -> Tensor:
    """Drawn whole and by name, so that it does not depend on the layout. A is drawn as in PEFT; B is zero."""
    weight = torch.zeros(shape, device="cpu")
    random = torch.Generator().manual_seed(zlib.crc32(name.encode(), seed))
    if name == SCORE_HEAD:
        return weight.normal_(std=0.02, generator=random)
    bound = shape[1] ** -0.5
    return weight.uniform_(-bound, bound, generator=random) if ".lora_A." in name else weight
