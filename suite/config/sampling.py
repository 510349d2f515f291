"""The keys that say how completions and episodes are sampled."""

from typing import Annotated

from pydantic import Field, field_validator

from suite.config.settings import Count, MayChange, NamesCode, Natural, Noted, OneOrMore, Plugin, Positive, Settings


class SamplingSettings(Settings):
    temperature: float = 0.9  # Above 0; with vLLM, from 0.01 to 2. The trainer scores at the same one.
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Nucleus sampling. Below 1 it biases the gradient, as the trainer scores all tokens."""
    top_k: Annotated[int, Field(ge=-1)] = -1
    """Samples among this many likeliest tokens, with the same bias. -1 for all."""
    max_completion_length: Count = 512  # Tokens in a completion, or in a whole episode with its replies.
    max_cache_tokens: MayChange[Count | None] = None
    """The KV cache of one replica. Unset: what fits half the free memory, or vLLM's share."""
    moe_routing_replay: bool = True  # Training reuses the experts that the sampler chose for each token.
    max_lag: Noted[Natural] = 0  # Above 0, sampling overlaps training, with weights up to this many steps old.
    partial_rollouts: Noted[bool] = False
    """With `max_lag`: new weights reach unfinished episodes, and a step takes the first groups that are done."""

    tools: Annotated[OneOrMore[Plugin], NamesCode("tool")] = ()
    """Functions that the model may call, each as `file.py:name` or `module:name`. They replace a row's own `tools`."""
    environment: Annotated[Plugin | dict[str, Plugin] | None, NamesCode("environment")] = None
    """A class that holds an episode's state, as `file.py:Name` or `module:Name`. Or several by name, of which a row's
    `environment` column picks one."""
    agent: Annotated[Plugin | None, NamesCode("agent")] = None
    """Your function that plays an episode through an OpenAI-compatible endpoint, as `file.py:name` or `module:name`."""
    agent_timeout: MayChange[Positive] = 1800  # Seconds for one episode of the agent.
    endpoint_host: MayChange[str] = "127.0.0.1"  # The address on which the agent's and the judge's endpoint listens.
    max_concurrent_episodes: MayChange[Count | None] = None  # Live episodes at once. Unset: all that are due.
    max_turns: Count | None = None  # The model's turns in an episode. Calls in the last are not made.
    tool_timeout: MayChange[Annotated[float, Field(gt=0, le=86_400)]] = 30  # Seconds for one call, `reset` or `step`.
    tool_workers: MayChange[Count] = 8
    """Processes for tools, and as many for environments or agents. Each runs one plain call at a time, or any number of
    async ones."""
    reset_retries: MayChange[Natural] = 2  # How often a failed `reset` is tried again before its episode is left out.

    @field_validator("temperature")
    @classmethod
    def _random(cls, temperature: float) -> float:
        if temperature <= 0:
            raise ValueError("training needs varied samples and divides by it, so it must be above 0. Try 1.0")
        return temperature

    @property
    def truncates(self) -> bool:
        return self.top_p < 1 or self.top_k > 0

    @property
    def multi_turn(self) -> bool:
        return bool(self.tools or self.environment or self.agent)

    @property
    def environments(self) -> dict[str, str]:
        """By name. A single one has the empty name."""
        return {"": self.environment} if isinstance(self.environment, str) else self.environment or {}
