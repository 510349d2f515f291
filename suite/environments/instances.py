"""The user's environments, inside the process that runs them. Each episode has an instance of its own."""

import functools
import inspect
import json
import traceback
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from suite.common.errors import ConfigError, RunError
from suite.environments.calls import Schema
from suite.environments.observations import Content, content_of
from suite.environments.tools import Tool
from suite.plugins.loading import declared, is_finite_number, load, then

_PROTOCOL = ("reset", "step", "close", "get_reward")
_LARGEST_ATTRIBUTE = 1 << 20  # bytes of JSON

_instances: dict[int, Any] = {}  # by the episode's number


def load_environments(*specs: str) -> None:
    for spec in specs:
        _tools(load("environment", spec), spec)


def describe_environment(spec: str) -> tuple[list[Schema], bool, bool]:
    """Its tools, whether it has `step`, and whether all of those are async; without any, whether `reset` is."""
    kind = load("environment", spec)
    tools = _tools(kind, spec)
    called = [getattr(kind, name) for name in (*tools, "step") if hasattr(kind, name)] or [kind.reset]
    return (
        [tool.schema for tool in tools.values()],
        hasattr(kind, "step"),
        all(map(inspect.iscoroutinefunction, called)),
    )


def reset(spec: str, number: int, row: dict[str, Any], folder: str) -> Any:
    """`folder`, here and below, takes the images that the user's code returns."""

    def begin() -> Any:
        environment = _instances[number] = load("environment", spec)()
        return environment.reset(**declared(environment.reset, row))

    return then(begin, functools.partial(_observed, folder), on_error=_with_trace)


def step(number: int, action: str, folder: str) -> Any:
    """None, here and below, if the episode was lost with an earlier process."""

    def checked(result: Any) -> tuple[Content, float, bool]:
        match result:
            case (observation, reward, done) if reward is None or is_finite_number(reward):
                return _observed(folder, observation), float(reward or 0), bool(done)
        raise RunError(f"`step` returned {result!r:.200}. Return (observation, a finite reward, done).")

    return then(lambda: _instances[number].step(action), checked) if number in _instances else None


def call_method(spec: str, number: int, name: str, arguments: dict[str, Any], folder: str) -> Any:
    if number not in _instances:
        return None
    return _tools(load("environment", spec), spec)[name].call(getattr(_instances[number], name), arguments, folder)


def outcome(number: int) -> Any:
    """What `get_reward` says, if there is one, and the public attributes that JSON can hold."""

    def checked(reward: Any) -> tuple[float | None, dict[str, Any]]:
        if reward is not None and not is_finite_number(reward):
            raise RunError(f"`get_reward` returned {reward!r:.200}. Return a finite number, or None.")
        values = getattr(environment, "__dict__", {}).items()
        attributes = {name: value for name, value in values if not name.startswith("_") and _is_plain(value)}
        return None if reward is None else float(reward), attributes

    environment = _instances.get(number)
    return None if environment is None else then(getattr(environment, "get_reward", lambda: None), checked)


def close(number: int) -> Any:
    return then(getattr(_instances.pop(number, None), "close", lambda: None), lambda _: None)


@functools.cache
def _tools(kind: Any, spec: str) -> dict[str, Tool]:
    if not (inspect.isclass(kind) and hasattr(kind, "reset")):
        raise ConfigError(f"`environment`: {spec} is not a class with the methods `reset` and `step`, or tools.")
    methods = dict(inspect.getmembers(kind, inspect.isfunction))
    names = [name for name in methods if not name.startswith("_") and name not in _PROTOCOL]
    if hasattr(kind, "step"):  # such a class may have public helpers, and a library's base class
        used = {name for method in methods.values() for name in _names_in(inspect.unwrap(method).__code__)}
        own = {name for name in names if methods[name].__doc__ and methods[name].__module__ == kind.__module__}
        names = sorted(own - used)
    return {name: Tool(name, _bound(kind, name), f"`environment`: the method {name} of {spec}") for name in names}


def _names_in(code: types.CodeType) -> set[str]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*map(_names_in, inner))


def _bound(kind: type, name: str) -> Callable[..., Any]:
    """Without its `self`."""
    function = getattr(kind, name)
    return (
        function if isinstance(inspect.getattr_static(kind, name), staticmethod) else types.MethodType(function, kind)
    )


def _is_plain(value: Any) -> bool:
    try:
        return len(json.dumps(value)) <= _LARGEST_ATTRIBUTE
    except (TypeError, ValueError, RecursionError):
        return False


def _with_trace(error: BaseException) -> NoReturn:
    raise RunError("".join(traceback.format_exception(error)).rstrip()) from None


def _observed(folder: str, observation: Any) -> Content:
    return Content("") if observation is None else content_of(observation, Path(folder))
