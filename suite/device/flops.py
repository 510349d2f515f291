"""The arithmetic that a pass needs, and what a GPU can do."""

import math
import re

from suite.batch.microbatch import Microbatch
from suite.models.architecture import Architecture

# Dense bfloat16 TFLOP/s, as NVIDIA's data sheets give them. The first pattern that matches counts.
_PEAKS = {
    "GB200": 2500, "B200": 2250, "H100 PCIe": 756, "H[12]00 NVL": 835, "H800 PCIe": 756, "G?H[128]00": 989,
    "A[18]00": 312, "L40S": 362, "L40": 181, "L4": 121, "A40": 150, "A30": 165, "A10": 125,
}  # fmt: skip


def peak_flops(device: str | None) -> float | None:
    if device and "MIG" not in device:
        return next((peak * 1e12 for name, peak in _PEAKS.items() if re.search(rf"\b{name}\b", device)), None)
    return None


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
