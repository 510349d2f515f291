"""When the sampler can use the trainer's weights as they lie."""

from suite.config.config import Config


def both_whole(config: Config) -> bool:
    """Every rank of the trainer holds each weight in one piece, and so does the sampler, in memory that we reach."""
    return config.layout.tp == config.layout.pp == config.layout.ep == 1 and not config.uses_vllm


def shares_weights(config: Config) -> bool:
    """The sampler has no weights of its own. A `sleep_level` that is set above 0 asks for a copy that can sleep."""
    together = any({"train", "rollout"} <= set(pool.roles) for pool in config.pools)
    return together and both_whole(config) and not config.paging.sleep_level
