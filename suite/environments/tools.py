"""The user's tools and environment, inside the process that runs them."""

import functools
import inspect
import re
import traceback
from pathlib import Path
from typing import Any, Literal, cast

from pydantic import ConfigDict, TypeAdapter, ValidationError

from suite.common.errors import ConfigError, RunError
from suite.environments.calls import Schema
from suite.environments.observations import Content, content_of
from suite.plugins.loading import awaited, call_by_keyword, is_finite_number, load

_tools: dict[str, "Tool"] = {}  # by name
_environments: dict[int, Any] = {}  # an instance of the user's class for each episode, by the episode's number


class Tool:
    """A function, described by its type hints and its docstring."""

    def __init__(self, spec: str) -> None:
        self.name = spec.rpartition(":")[2]
        self._function = load("tools", spec)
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

    def __call__(self, arguments: dict[str, Any], folder: str) -> tuple[Literal["ok", "malformed"], Content]:
        try:
            checked = self._binder.validate_python(arguments)
        except ValidationError as error:
            faults = [f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()]
            return "malformed", Content("; ".join(faults))
        return "ok", content_of(awaited(self._function(**checked)), Path(folder))

    def _describe(self, parameters: dict[str, Any]) -> Schema:
        """From a docstring in Google's style, of which any part may be missing or free text.

        transformers' `get_json_schema` refuses a missing hint or description, and docstring-parser a free line."""
        summary, *rest = re.split(r"(?m)^(Args|Returns|Raises):\s*$", inspect.getdoc(self._function) or "")
        sections = dict(zip(rest[::2], rest[1::2], strict=True))
        listing = inspect.cleandoc("\n" + sections.get("Args", ""))
        meanings = dict(re.findall(r"(?m)^(\w+)(?: \(.*?\))?:(.*(?:\n[ \t].*)*)", listing))
        for name, described in parameters["properties"].items():
            described.pop("title", None)
            if name in meanings:
                described["description"] = " ".join(meanings[name].split())
        shown = {key: parameters[key] for key in ("type", "properties", "required", "$defs") if key in parameters}
        function = {"name": self.name, "description": summary.strip(), "parameters": shown}
        return {"type": "function", "function": function}


def load_tools(*specs: str) -> None:
    _tools.update({tool.name: tool for tool in map(Tool, specs)})


def tool_schemas() -> list[Schema]:
    return [tool.schema for tool in _tools.values()]


def call_tool(name: str, arguments: dict[str, Any], folder: str) -> tuple[Literal["ok", "malformed"], Content]:
    """`folder`, here and below, takes the images that the user's code returns."""
    return _tools[name](arguments, folder)


def load_environment(spec: str) -> None:
    found = load("environment", spec)
    if not (inspect.isclass(found) and hasattr(found, "reset") and hasattr(found, "step")):
        raise ConfigError(f"`environment`: {spec} is not a class with the methods `reset` and `step`.")


def reset_environment(spec: str, number: int, row: dict[str, Any], folder: str) -> Content:
    try:
        environment = _environments[number] = load("environment", spec)()
        observation = call_by_keyword(environment.reset, row)
    except Exception as error:
        raise RunError("".join(traceback.format_exception(error)).rstrip()) from None
    return _observed(observation, folder)


def step_environment(number: int, action: str, folder: str) -> tuple[Content, float, bool] | None:
    """None if the episode was lost with an earlier process."""
    if number not in _environments:
        return None
    result = awaited(_environments[number].step(action))
    match result:
        case (observation, reward, done) if reward is None or is_finite_number(reward):
            return _observed(observation, folder), float(reward or 0), bool(done)
    raise RunError(f"`step` returned {result!r:.200}. Return (observation, a finite reward, done).")


def close_environment(number: int) -> None:
    environment: Any = _environments.pop(number, None)
    if hasattr(environment, "close"):
        awaited(environment.close())


def _observed(observation: Any, folder: str) -> Content:
    return Content("") if observation is None else content_of(observation, Path(folder))
