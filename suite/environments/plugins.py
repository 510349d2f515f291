"""The user's tools and environment, inside the process that runs them."""

import asyncio
import functools
import inspect
import json
import math
import re
import traceback
from collections.abc import Callable
from typing import Any, cast

from pydantic import ConfigDict, TypeAdapter, ValidationError

from suite.common.errors import ConfigError, RunError
from suite.environments.calls import Schema
from suite.rewards.plugins import import_place


class BadArgumentsError(Exception):
    pass


class Tool:
    """A function, described by its type hints and its docstring."""

    def __init__(self, spec: str) -> None:
        self.name, self._function = spec.rpartition(":")[2], _load("tools", spec)
        if not callable(self._function) or inspect.isclass(self._function):
            raise ConfigError(f"`tools`: {spec} is not a function.")

        @functools.wraps(self._function)
        def bind(**arguments: Any) -> dict[str, Any]:
            return arguments

        try:
            for each in inspect.signature(self._function).parameters.values():
                if each.kind in (each.POSITIONAL_ONLY, each.VAR_POSITIONAL):
                    raise TypeError(f"a call gives its arguments by name, which `{each}` cannot take")
            self._binder = TypeAdapter[Any](cast(Any, bind), config=ConfigDict(coerce_numbers_to_str=True))
            self.schema = self._describe(self._binder.json_schema())
        except Exception as error:
            raise ConfigError(
                f"`tools`: {spec} cannot be described to the model: {str(error).splitlines()[0]}\n"
                "Give it named arguments of types that JSON has."
            ) from None

    def __call__(self, arguments: dict[str, Any]) -> str:
        try:
            checked = self._binder.validate_python(arguments)
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
            raise BadArgumentsError("; ".join(problems)) from None
        return _text(_finish(self._function(**checked)))

    def _describe(self, parameters: dict[str, Any]) -> Schema:
        """As transformers does it, from a docstring in Google's style; but here every part may be missing."""
        summary, *rest = re.split(
            r"^(Args|Returns|Raises):\s*$", inspect.getdoc(self._function) or "", flags=re.MULTILINE
        )
        listing = inspect.cleandoc("\n" + dict(zip(rest[::2], rest[1::2], strict=True)).get("Args", ""))
        meanings = dict(re.findall(r"^(\w+)(?: \(.*?\))?:(.*(?:\n[ \t].*)*)", listing, re.MULTILINE))
        for name, described in parameters["properties"].items():
            described.pop("title", None)
            if name in meanings:
                described["description"] = " ".join(meanings[name].split())
        shown = {key: parameters[key] for key in ("type", "properties", "required", "$defs") if key in parameters}
        return {
            "type": "function",
            "function": {"name": self.name, "description": summary.strip(), "parameters": shown},
        }


class Environments:
    """An instance of the user's class for each episode, by the episode's number."""

    def __init__(self, spec: str) -> None:
        self._spec, self._kind = spec, _load("environment", spec)
        if not (inspect.isclass(self._kind) and hasattr(self._kind, "reset") and hasattr(self._kind, "step")):
            raise ConfigError(f"`environment`: {spec} is not a class with the methods `reset` and `step`.")
        self._open: dict[int, Any] = {}

    def reset(self, number: int, row: dict[str, Any]) -> str:
        try:
            environment = self._open[number] = self._kind()
            taken = inspect.signature(environment.reset).parameters
            if not any(each.kind is each.VAR_KEYWORD for each in taken.values()):
                row = {name: value for name, value in row.items() if name in taken}
            observation = _finish(environment.reset(**row))
        except Exception as error:
            raise RunError("".join(traceback.format_exception(error)).rstrip()) from None
        return "" if observation is None else _text(observation)

    def step(self, number: int, action: str) -> tuple[str, float, bool] | None:
        """None if the episode was lost with an earlier process."""
        if number not in self._open:
            return None
        result = _finish(self._open[number].step(action))
        match result:
            case (observation, reward, done) if reward is None or (
                hasattr(reward, "__float__") and math.isfinite(reward)
            ):
                return "" if observation is None else _text(observation), float(reward or 0), bool(done)
        raise RunError(f"`step` returned {result!r:.200}. Return (observation, a finite reward, done).")

    def close(self, number: int) -> None:
        if hasattr(environment := self._open.pop(number, None), "close"):
            _finish(environment.close())


def _load(key: str, spec: str) -> Any:
    place, _, name = spec.rpartition(":")
    try:
        return getattr(import_place(place), name)
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == place]
        line = f" at line {frames[-1].lineno}" if frames else ""
        raise ConfigError(f"`{key}`: cannot load {spec}: {type(error).__name__}{line}: {error}") from None


def _finish(result: Any) -> Any:
    if not inspect.isawaitable(result):
        return result
    task = asyncio.ensure_future(result, loop=_event_loop())
    try:
        return _event_loop().run_until_complete(task)
    finally:
        task.cancel()  # after a timeout


_event_loop: Callable[[], asyncio.AbstractEventLoop] = functools.cache(asyncio.new_event_loop)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
