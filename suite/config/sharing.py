"""When the sampler can use the trainer's weights as they lie."""

import math

from suite.config.config import Config
from suite.models.architecture import Shapes

_LARGE_BYTES = 256 << 10


def both_whole(config: Config) -> bool:
    """Every rank of the trainer holds each weight in one piece, and so does the sampler, in memory that we reach."""
    return config.layout.tp == config.layout.pp == config.layout.ep == 1 and not config.uses_vllm


def shares_weights(config: Config) -> bool:
    """The sampler has no weights of its own. A `sleep_level` that is set above 0 asks for a copy that can sleep."""
    together = any({"train", "rollout"} <= set(pool.roles) for pool in config.pools)
    return together and both_whole(config) and not (config.paging.sleep_level or config.inference)


def packed_shapes(shapes: Shapes, width: int, bucket_bytes: int) -> Shapes:
    """Between two whole copies, the weights that are too small to travel on their own. `width` is bytes per value."""
    least = max(1, min(_LARGE_BYTES, bucket_bytes // 4) // width)
    return {name: shape for name, shape in shapes.items() if math.prod(shape) < least}
