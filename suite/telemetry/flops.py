"""The arithmetic that a pass needs, and what a GPU can do."""

import math
import re
from collections.abc import Iterable

from suite.data.batch import Group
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


def computed_tokens(groups: Iterable[Group]) -> int:
    return sum(len(group.prefix) + sum(len(branch.tokens) for branch in group.branches) for group in groups)


def pass_flops(model: Architecture, groups: list[Group], vocabulary: bool, backward: bool, lora: bool) -> float:
    """A shared prefix counts once, the vocabulary only at scored tokens, and recomputation not at all."""
    weights = sum(map(math.prod, model.projections(0).values()))
    weights += model.hidden * (model.experts + 3 * model.ffn * model.top_k)
    products = model.layers * weights * computed_tokens(groups)
    if vocabulary:
        scored = sum(int(branch.scored.sum()) for group in groups for branch in group.branches)
        products += model.hidden * model.vocab * scored
    pairs = sum(model.windows.count(window) * _pairs(groups, window) for window in set(model.windows))
    attention = 2 * model.heads * model.head_dim * pairs
    if not backward:
        return 2.0 * (products + attention)
    return 2.0 * (products * (2 if lora else 3) + attention * 3)  # frozen weights need no gradient of their own


def _pairs(groups: list[Group], window: int | None) -> int:
    """Of a query and a key that it sees."""

    def causal(length: int) -> int:
        seen = min(length, window or length)
        return seen * (seen + 1) // 2 + (length - seen) * seen

    return sum(
        sum(causal(len(group.prefix) + len(branch.tokens)) for branch in group.branches)
        - causal(len(group.prefix)) * (len(group.branches) - 1)
        for group in groups
    )
