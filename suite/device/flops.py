"""The arithmetic that a pass needs, and what a GPU can do."""

import math

from suite.batch.microbatch import Microbatch
from suite.device.gpu_models import find_model
from suite.models.architecture import Architecture


def peak_flops(device: str | None) -> float | None:
    """Of a whole GPU of a known model."""
    model = find_model(device) if device and "MIG" not in device else None
    return model.teraflops * 1e12 if model and model.teraflops else None


def pass_flops(model: Architecture, batch: Microbatch, vocabulary: bool, backward: bool, lora: bool) -> float:
    """A shared prefix counts once, the vocabulary only where it is read, and recomputation not at all."""
    weights = sum(map(math.prod, model.projections(0).values()))
    weights += model.hidden * (model.experts + 3 * model.ffn * model.top_k)
    products = model.layers * weights * batch.real_tokens + model.hidden * model.vocab * len(batch.reads) * vocabulary
    pairs = sum(model.windows.count(window) * attended(batch, window) for window in set(model.windows))
    attention = 2 * model.heads * model.head_dim * pairs
    if not backward:
        return 2.0 * (products + attention)
    return 2.0 * (products * (2 if lora else 3) + attention * 3)  # frozen weights need no gradient of their own


def attended(batch: Microbatch, window: int | None) -> int:
    """The pairs of a query and a key that it sees."""
    seen = batch.positions[: batch.real_tokens] + 1
    return int((seen.clip(max=window) if window else seen).sum())
