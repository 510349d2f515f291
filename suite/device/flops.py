"""The arithmetic that a pass needs, and what a GPU can do."""

import functools

from suite.batch.microbatch import Microbatch
from suite.device.gpu_models import find_model
from suite.models.architecture import Architecture


def peak_flops(device: str | None) -> float | None:
    """Of a whole GPU of a known model."""
    model = find_model(device) if device and "MIG" not in device else None
    return model.teraflops * 1e12 if model and model.teraflops else None


def pass_flops(model: Architecture, batch: Microbatch, vocabulary: bool, backward: bool, lora: bool) -> float:
    """A shared prefix counts once, the vocabulary only where it is read, and recomputation not at all."""
    layers = model.layer_work
    products = sum(layer.products for layer in layers) * batch.real_tokens
    products += model.hidden * model.vocab * len(batch.reads) * vocabulary
    pairs = functools.cache(functools.partial(attended, batch))
    mixing = sum(attention.per_key * pairs(attention.window) for layer in layers for attention in layer.attention)
    mixing += sum(layer.scanning for layer in layers) * batch.real_tokens
    tower = 0
    if model.tower and batch.images:  # its attention is left out
        tower = model.tower.parameters * sum(image.patches for image in batch.images.distinct)
    if not backward:
        return 2.0 * (products + mixing + tower)
    passes = 2 if lora else 3  # frozen weights need no gradient of their own
    trains_tower = model.tower is not None and "vit" not in model.tower.frozen
    return 2.0 * (products * passes + mixing * 3 + tower * (passes if trains_tower else 1))


def attended(batch: Microbatch, window: int | None) -> int:
    """The pairs of a query and a key that it sees."""
    seen = batch.positions[: batch.real_tokens] + 1
    return int((seen.clip(max=window) if window else seen).sum())
