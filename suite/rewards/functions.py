"""Loading a reward function, and calling it as TRL does. All of this runs in the reward's own process."""

import functools
import inspect
import traceback
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import msgspec

from suite.batch.groups import Image
from suite.common.errors import ConfigError, RunError
from suite.data.image_processor import read_image
from suite.plugins.loading import check_offered, check_spec, declared, is_finite_number, load, then
from suite.rewards import foreign
from suite.rewards.builtin import BUILT_IN, Options

Keywords = dict[str, list[Any]]  # one entry per completion

_ALWAYS_OFFERED = ("prompts", "completions", "completion_ids", "log_metric", "trainer_state", "images")
SHOWN = "shown images"  # the references that become `images`, under a name that no function takes
ATTRIBUTES = "attributes of environments"  # likewise for `environments`


class RewardResult(NamedTuple):
    rewards: list[float | None]
    logged: dict[str, float]
    trace: str | None = None  # if the function raised


def check_reward(spec: str) -> None:
    """What can be told without running the user's code."""
    if ":" in spec:
        check_spec("reward_funcs", spec)
    elif spec not in BUILT_IN:
        forms = f"a built-in reward ({', '.join(BUILT_IN)}), file.py:function or module:function"
        raise ConfigError(f"`reward_funcs` has {spec!r}. Each entry must be {forms}.")


@functools.cache
def load_reward(spec: str) -> Callable[..., Any]:
    function = BUILT_IN.get(spec) or load("reward_funcs", spec, prepare=foreign.adapt)
    if not callable(function):
        fix = "Write one that takes `completions` and `**kwargs`."
        raise ConfigError(f"`reward_funcs`: {spec} is not a function. {fix}")
    return function


def load_rewards(*specs: str) -> None:
    for spec in specs:
        load_reward(spec)


def is_async(spec: str) -> bool:
    return inspect.iscoroutinefunction(load_reward(spec))


def check_keywords(spec: str, columns: list[str]) -> None:
    if spec not in BUILT_IN:
        check_offered(load_reward(spec), [*_ALWAYS_OFFERED, *columns], f"`reward_funcs`: {spec}", "a reward")


def call_reward(spec: str, keywords: Keywords, sources: list[str], options: Options, shared: dict[str, Any]) -> Any:
    """A RewardResult, or an awaitable of one. `sources` names each completion's row.

    `options` are the built-in rewards'. `shared` has the keywords that are one object for all completions.
    """
    function = functools.partial(BUILT_IN[spec], options) if spec in BUILT_IN else load_reward(spec)
    logged: dict[str, float] = {}

    def log_metric(name: str, value: float) -> None:
        logged[str(name)] = float(value)

    keywords = dict(keywords)
    shown = keywords.pop(SHOWN, None)
    if shown and spec not in BUILT_IN and declared(function, {"images": None, "image": None}):
        keywords |= _pictures(shown)
    elif "images" in inspect.signature(function).parameters:
        keywords.setdefault("images", [[] for _ in sources])
    if ATTRIBUTES in keywords:
        keywords["environments"] = [SimpleNamespace(**each) for each in keywords.pop(ATTRIBUTES)]
    objects = {name: SimpleNamespace(**fields) for name, fields in shared.items() if fields is not None}
    offered = keywords | objects | {"log_metric": log_metric}
    return then(
        lambda: function(**declared(function, offered)),
        lambda returned: RewardResult(_checked(returned, spec, sources), logged),
        on_error=lambda error: RewardResult([], {}, trace="".join(traceback.format_exception(error)).rstrip()),
    )


def _checked(returned: Any, spec: str, sources: list[str]) -> list[float | None]:
    values = returned.tolist() if hasattr(returned, "tolist") else returned
    if not isinstance(values, list | tuple) or len(values) != len(sources):
        found = f"{len(values)} values" if isinstance(values, list | tuple) else repr(values)[:80]
        problem = f"the reward {spec} returned {found} for {len(sources)} completions, from {sources[0]} on"
        raise RunError(f"{problem}. Return a list with one number, or None, per completion.")
    return [_number(value, spec, source) for value, source in zip(values, sources, strict=True)]


def _pictures(shown: list[Any]) -> Keywords:
    """Each completion's images, as the model saw them. One that several show is read once."""
    references = msgspec.convert(shown, list[tuple[Image, ...]])
    read = functools.cache(read_image)
    images = [list(map(read, own)) for own in references]
    return {"images": images, "image": [own[0] if own else None for own in images]}


def _number(value: Any, spec: str, source: str) -> float | None:
    if value is not None and not is_finite_number(value):
        raise RunError(f"the reward {spec} returned {value!r} for the row {source}. Return a finite number, or None.")
    return None if value is None else float(value)
