"""The settings of the judge: a model that rewards can ask."""

from suite.config.sections import ModelSource
from suite.config.settings import Count, MayChange
from suite.config.vllm import VllmSettings


class JudgeSettings(VllmSettings):
    """The keys of the `judge` block, beside its hardware. A request sets its own temperature."""

    model: ModelSource  # Any supported model that generates, with a chat template.
    max_completion_length: Count = 1024  # Tokens in a reply, where the request allows more.
    max_cache_tokens: MayChange[Count | None] = None  # The KV cache of one replica.
