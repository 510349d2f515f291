"""Loading a reward function, and calling it as TRL does."""

import functools
import inspect
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from suite.common.errors import ConfigError, RunError
from suite.plugins.loading import call_by_keyword, check_spec, declared, is_finite_number, load
from suite.rewards.builtin import BUILT_IN, Options

Keywords = dict[str, list[Any]]  # one entry per completion
RewardResult = tuple[list[float | None], dict[str, float]]  # rewards, and what the function logged


def check_reward(spec: str) -> None:
    """What can be told without running the user's code."""
    if ":" in spec:
        check_spec("reward_funcs", spec)
    elif spec not in BUILT_IN:
        forms = f"a built-in reward ({', '.join(BUILT_IN)}), file.py:function or module:function"
        raise ConfigError(f"`reward_funcs` has {spec!r}. Each entry must be {forms}.")


@functools.cache
def load_reward(spec: str) -> Callable[..., Any]:
    function = BUILT_IN.get(spec) or load("reward_funcs", spec, prepare=_adapt_ms_swift_class)
    if not callable(function):
        fix = "Write one that takes `completions` and `**kwargs`."
        raise ConfigError(f"`reward_funcs`: {spec} is not a function. {fix}")
    return function


def load_rewards(*specs: str) -> None:
    for spec in specs:
        load_reward(spec)


def _adapt_ms_swift_class(found: Any) -> Any:
    """A class is made once, and its instance gets the completions first and as text."""
    if not isinstance(found, type):
        return found
    reward: Any = found(None) if "args" in inspect.signature(found).parameters else found()

    def call(prompts: list[Any], completions: list[Any], completion_ids: list[list[int]], **columns: Any) -> Any:
        chats = [
            _as_turns(prompt, "user") + _as_turns(completion, "assistant")
            for prompt, completion in zip(prompts, completions, strict=True)
        ]
        offered = columns | {"messages": chats, "response_token_ids": completion_ids, "trainer_state": None}
        return reward([chat[-1]["content"] for chat in chats], **declared(reward, offered))

    return call if callable(reward) else None


def _as_turns(value: Any, role: str) -> list[dict[str, Any]]:
    return [{"role": role, "content": value}] if isinstance(value, str) else list(value)


def call_reward(spec: str, keywords: Keywords, sources: list[str], options: Options) -> RewardResult:
    """`sources` names each completion's row; `options` are the built-in rewards' settings."""
    function = functools.partial(BUILT_IN[spec], options) if spec in BUILT_IN else load_reward(spec)
    logged: dict[str, float] = {}
    offered = {"log_metric": lambda name, value: logged.update({str(name): float(value)})}
    try:
        returned = call_by_keyword(function, keywords | offered)
    except (Exception, SystemExit) as error:
        trace = "".join(traceback.format_exception(error)).rstrip()
        culprit = f"the batch that starts with {sources[0]}"
        for source, single in one_by_one(keywords, sources):
            try:
                call_by_keyword(function, single | offered)
            except (Exception, SystemExit):
                culprit = f"the row {source}"
                break
        raise RunError(f"the reward {spec} raised an error on {culprit}:\n{trace}") from None
    values = returned.tolist() if hasattr(returned, "tolist") else returned
    if not isinstance(values, list | tuple) or len(values) != len(sources):
        found = f"{len(values)} values" if isinstance(values, list | tuple) else repr(values)[:80]
        problem = f"the reward {spec} returned {found} for {len(sources)} completions, from {sources[0]} on"
        raise RunError(f"{problem}. Return a list with one number, or None, per completion.")
    return [_number(value, spec, source) for value, source in zip(values, sources, strict=True)], logged


def one_by_one(keywords: Keywords, sources: list[str]) -> Iterator[tuple[str, Keywords]]:
    """Each completion as a batch of its own, to find the one on which a reward fails."""
    for index, source in enumerate(sources):
        yield source, {name: values[index : index + 1] for name, values in keywords.items()}


def _number(value: Any, spec: str, source: str) -> float | None:
    if value is not None and not is_finite_number(value):
        raise RunError(f"the reward {spec} returned {value!r} for the row {source}. Return a finite number, or None.")
    return None if value is None else float(value)
