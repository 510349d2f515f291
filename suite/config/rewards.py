"""The keys of the reward functions."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from suite.config.settings import (
    Count,
    MayChange,
    NamesCode,
    Natural,
    OneOrMore,
    Positive,
    Settings,
    absolute,
)


class RewardSettings(Settings):
    reward_funcs: Annotated[OneOrMore[str], NamesCode("reward")] = ()
    """Each is a built-in reward's name, `file.py:name` or `module:name`."""
    reward_weights: OneOrMore[float] | None = None
    """One for each function, then the environment or the agent, then the reward model. Unset: 1 each."""
    task_rewards: dict[str, OneOrMore[str]] = {}  # noqa: RUF012 - pydantic copies defaults
    """For each task, the names of the functions that score its rows. Unset: all score every row."""
    task_column: str | None = None  # The column that holds a row's task. Unset: `task`, or else `data_source`.
    reward_workers: MayChange[Natural | None] = None
    """Processes that compute rewards. Unset: one per function. 0 runs them in the controller, with no time limit."""
    split_rewards: MayChange[bool] = False
    """Deals a step's prompts out to all `reward_workers`, so that a function sees only some of them in a call."""
    reward_retries: MayChange[Natural] = 2  # How often a function that raises or crashes is called again.
    reward_timeout: MayChange[Positive] = 300  # Seconds for one step's rewards.

    judge_rubric: str | None = None  # For the reward `judge`: what to score by, where a row has no `rubric`.
    judge_max_score: Count = 10  # The top of its scale. The reward is the score over this.
    repetition_n_grams: Count = 3  # For the reward `repetition`: the words in an n-gram.
    repetition_max_penalty: Annotated[float, Field(le=0)] = -1.0  # Its value when every n-gram repeats.
    soft_max_length: Count | None = None  # Where `soft_overlong` reaches -1. Unset: `max_completion_length`.
    soft_cache_length: Count | None = None  # Over how many tokens it falls from 0. Unset: a fifth of that.
    cosine_max_len: Count | None = None  # The longest length for `cosine`. Unset: `max_completion_length`.
    cosine_min_len_value_wrong: float = -0.5  # Its value for a wrong answer of length 0.
    cosine_max_len_value_wrong: float = 0.0  # Its value for a wrong answer of the longest length.
    cosine_min_len_value_correct: float = 1.0  # Its value for a right answer of length 0.
    cosine_max_len_value_correct: float = 0.5  # Its value for a right answer of the longest length.

    @field_validator("reward_funcs")
    @classmethod
    def _locate(cls, specs: tuple[str, ...]) -> Any:
        def locate(spec: str) -> str:
            file, _, function = spec.rpartition(":")
            return f"{absolute(Path(file))}:{function}" if file.endswith(".py") else spec

        return tuple(map(locate, specs))

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name in {name for names in self.task_rewards.values() for name in names} - set(self.names):
            raise ValueError(f"`task_rewards` names {name}, but those of `reward_funcs` are {', '.join(self.names)}")
        if self.split_rewards and (self.reward_workers or 0) < 2:
            raise ValueError("`split_rewards` needs several processes. Set `reward_workers` to 2 or more")
        return self

    @property
    def names(self) -> list[str]:
        """The functions' names in the log. Those that share one are numbered."""
        names = [spec.rpartition(":")[2] for spec in self.reward_funcs]
        return [name if names.count(name) == 1 else f"{name}_{index}" for index, name in enumerate(names)]

    @property
    def processes(self) -> int:
        functions = len(self.reward_funcs)
        if self.reward_workers is None or not functions:
            return functions
        return self.reward_workers if self.split_rewards else min(self.reward_workers, functions)

    def builtin_options(self, max_completion_length: int) -> dict[str, Any]:
        """The settings of the built-in rewards, with the defaults that follow from the completions' length."""
        longest = self.soft_max_length or max_completion_length
        defaults = {"soft_max_length": longest, "soft_cache_length": max(1, longest // 5)}
        return defaults | {"cosine_max_len": max_completion_length} | self.model_dump(exclude_none=True)
