"""What a run should know of the built-in sampler on its models."""

from collections.abc import Iterator

from suite.config.config import Config
from suite.models.architecture import Architecture
from suite.models.traced import TracedArchitecture


def sampler_notices(config: Config, models: dict[str, Architecture]) -> Iterator[str]:
    samples_policy = config.algorithm.samples and not config.uses_vllm
    for name, own in (each for pool in config.pools for each in config.samplers_in(pool).items()):
        if not own.uses_vllm and (notice := models[name].cache_shape.notice):
            yield f"{config.models[name]}: {notice}"
    if samples_policy and (notice := _rope_notice(config, models["policy"])):
        yield notice


def _rope_notice(config: Config, policy: Architecture) -> str | None:
    assert config.sampling
    limit = policy.verdict.length_limit if isinstance(policy, TracedArchitecture) else None
    prompts = config.data.max_length
    if limit is None or (prompts and prompts + config.sampling.max_completion_length <= limit):
        return None
    return (
        f"Beyond {limit} tokens, this model's RoPE depends on a sequence's length. The sampler takes the longest that "
        "a sequence may become and the trainer its true length, so `logprob_gap` can rise. To rule that out, keep the "
        f"sum of `max_length` and `max_completion_length` within {limit}."
    )
