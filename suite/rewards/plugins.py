"""Finding a reward function, and calling it as TRL does."""

import ast
import asyncio
import difflib
import functools
import importlib
import importlib.util
import inspect
import math
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from suite.common.errors import ConfigError, RunError
from suite.rewards.builtin import BUILT_IN

Keywords = dict[str, list[Any]]  # one entry per completion
Result = tuple[list[float | None], dict[str, float]]  # rewards, and what the function logged


def check_reward(spec: str) -> None:
    """What can be told without running the user's code."""
    place, _, name = spec.rpartition(":")
    if spec in BUILT_IN:
        return
    if not place or not name.isidentifier():
        forms = f"a built-in reward ({', '.join(BUILT_IN)}), file.py:function or module:function"
        raise ConfigError(f"`reward_funcs` has {spec!r}. Each entry must be {forms}.")
    if not place.endswith(".py"):
        return
    try:
        nodes = list(ast.walk(ast.parse(Path(place).read_bytes(), place)))
    except OSError as error:
        raise ConfigError(
            f"`reward_funcs`: cannot read {place}: {error.strerror}. Paths start at {Path.cwd()}."
        ) from None
    except (SyntaxError, ValueError) as error:
        raise ConfigError(f"`reward_funcs`: {place} is not valid Python: {error}.") from None
    functions = [node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)]
    mentioned = {getattr(node, field, None) for node in nodes for field in ("id", "name", "asname")}
    if not mentioned & {name, "*", "globals"}:
        close = difflib.get_close_matches(name, functions, n=1) or functions
        raise ConfigError(f"`reward_funcs`: {place} has no function {name}. It has: {', '.join(close) or 'none'}.")


@functools.cache
def load_reward(spec: str) -> Callable[..., Any]:
    if spec in BUILT_IN:
        return BUILT_IN[spec]
    place, _, name = spec.rpartition(":")
    try:
        function = getattr(import_place(place), name)
        if inspect.isclass(function):
            function = _as_ms_swift_calls(function)
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == place]
        line = f" at line {frames[-1].lineno}" if frames else ""
        theirs = isinstance(error, ImportError) and (error.name or "").partition(".")[0] == "swift"
        fix = ". Remove the imports from swift, the base class and the `orms` lines: none is needed" * theirs
        raise ConfigError(f"`reward_funcs`: cannot load {spec}: {type(error).__name__}{line}: {error}{fix}") from None
    if not callable(function):
        raise ConfigError(
            f"`reward_funcs`: {spec} is not a function. Write one that takes `completions` and `**kwargs`."
        )
    return function


def _as_ms_swift_calls(kind: type) -> Callable[..., Any] | None:
    """A class is made once, and its instance gets the completions first and as text."""
    reward = kind(None) if "args" in inspect.signature(kind).parameters else kind()

    def call(prompts: list[Any], completions: list[Any], completion_ids: list[list[int]], **columns: Any) -> Any:
        chats = [
            _as_turns(prompt, "user") + _as_turns(completion, "assistant")
            for prompt, completion in zip(prompts, completions, strict=True)
        ]
        offered = columns | {"messages": chats, "response_token_ids": completion_ids, "trainer_state": None}
        return reward([chat[-1]["content"] for chat in chats], **_accepted(reward, offered))

    return call if callable(reward) else None


def _as_turns(value: Any, role: str) -> list[dict[str, Any]]:
    return [{"role": role, "content": value}] if isinstance(value, str) else list(value)


@functools.cache
def import_place(place: str) -> ModuleType:
    if not place.endswith(".py"):
        sys.path.append(os.environ.get("HETSUITE_MODULES") or str(Path.cwd()))  # a queued job's frozen copy
        return importlib.import_module(place)
    sys.path.append(str(Path(place).parent))  # for the file's neighbours
    spec = importlib.util.spec_from_file_location(f"hetsuite_reward_{len(sys.modules)}", place)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def call_reward(spec: str, keywords: Keywords, sources: list[str], options: dict[str, Any]) -> Result:
    """`sources` names each completion's row; `options` are the built-in rewards' settings."""
    function, logged = load_reward(spec), dict[str, float]()
    if spec in BUILT_IN:
        function = functools.partial(function, options)
    try:
        returned = _call(function, keywords, logged)
    except Exception as error:
        trace = "".join(traceback.format_exception(error)).rstrip()
        raise RunError(
            f"the reward {spec} raised an error on {_culprit(function, keywords, sources)}:\n{trace}"
        ) from None
    values = returned.tolist() if hasattr(returned, "tolist") else returned
    if not isinstance(values, list | tuple) or len(values) != len(sources):
        found = f"{len(values)} values" if isinstance(values, list | tuple) else repr(values)[:80]
        problem = f"the reward {spec} returned {found} for {len(sources)} completions, from {sources[0]} on"
        raise RunError(f"{problem}. Return a list with one number, or None, per completion.")
    return [_number(value, spec, source) for value, source in zip(values, sources, strict=True)], logged


def _call(function: Callable[..., Any], keywords: Keywords, logged: dict[str, float]) -> Any:
    offered: dict[str, Any] = keywords | {"log_metric": lambda name, value: logged.update({str(name): float(value)})}
    result = function(**_accepted(function, offered))
    return _event_loop().run_until_complete(result) if inspect.isawaitable(result) else result


def _accepted(function: Callable[..., Any], offered: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return offered
    return {name: value for name, value in offered.items() if name in parameters}


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, since clients that a reward keeps are bound to the loop that made them."""
    return asyncio.new_event_loop()


def _culprit(function: Callable[..., Any], keywords: Keywords, sources: list[str]) -> str:
    for index, source in enumerate(sources):
        try:
            _call(function, {name: values[index : index + 1] for name, values in keywords.items()}, {})
        except Exception:
            return f"the row {source}"
    return f"the batch that starts with {sources[0]}"


def _number(value: Any, spec: str, source: str) -> float | None:
    if value is None:
        return None
    if not hasattr(value, "__float__") or not math.isfinite(value):
        raise RunError(f"the reward {spec} returned {value!r} for the row {source}. Return a finite number, or None.")
    return float(value)
