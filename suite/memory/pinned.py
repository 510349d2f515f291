"""The host memory that pinned buffers take. torch rounds each one up to a power of two."""

import math

from suite.memory.footprint import Footprint
from suite.models.traced import TracedArchitecture


def pinned(size: float) -> float:
    return 1 << (math.ceil(size) - 1).bit_length() if size > 0 else 0


def in_buckets(size: float, bucket_bytes: float) -> float:
    """The pager's buckets are powers of two, so only a part's last one grows."""
    bucket = pinned(int(bucket_bytes) + 1) / 2
    return size - size % bucket + pinned(size % bucket)


def sleeping_vllm(model: Footprint) -> float:
    """It copies each weight into a buffer of its own. It fuses q with k and v, and gate with up."""
    shape, tp = model.model, model.layout.tp
    if isinstance(shape, TracedArchitecture):  # taken to be fused as transformers has them
        tensors = [held for held in shape.held.values() if not (shape.tied and shape.head_name in held.stored)]
        return sum(pinned(model.width * math.prod(held.shape) / tp) for held in tensors) + model.width * model.adapters
    queries = shape.heads * shape.head_dim / tp
    keys = max(1, shape.kv_heads / tp) * shape.head_dim
    inner = max(1, shape.experts) * shape.ffn / tp
    row = model.width * shape.hidden
    layer = sum(pinned(row * rows) for rows in (queries + 2 * keys, queries, 2 * inner, inner, shape.experts))
    tables = 1 if shape.tied else 2
    return shape.layers * layer + tables * pinned(row * model.words) + model.width * model.adapters
