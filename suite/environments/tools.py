"""The user's tools, inside the process that runs them."""

import functools
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from pydantic import ConfigDict, TypeAdapter, ValidationError

from suite.common.errors import ConfigError
from suite.environments.calls import Schema
from suite.environments.observations import Content, content_of
from suite.plugins.loading import load, then

_tools: dict[str, "Tool"] = {}  # by name


class Tool:
    """A function, described by its type hints and its docstring."""

    def __init__(self, name: str, function: Callable[..., Any], label: str) -> None:
        """`label` names it in errors."""
        self.name, self.function = name, function
        if not callable(function) or inspect.isclass(function):
            raise ConfigError(f"{label} is not a function.")

        @functools.wraps(self.function)
        def bind(**arguments: Any) -> dict[str, Any]:
            return arguments

        bind.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]  # a method's, without `self`
        try:
            for each in inspect.signature(self.function).parameters.values():
                if each.kind in (each.POSITIONAL_ONLY, each.VAR_POSITIONAL):
                    raise TypeError(f"a call gives its arguments by name, which `{each}` cannot take")
            self._binder = TypeAdapter[Any](cast(Any, bind), config=ConfigDict(coerce_numbers_to_str=True))
            self.schema = self._describe(self._binder.json_schema())
        except Exception as error:
            raise ConfigError(
                f"{label} cannot be described to the model: {str(error).splitlines()[0]}\n"
                "Give it named arguments of types that JSON has."
            ) from None

    def call(self, function: Callable[..., Any], arguments: dict[str, Any], folder: str) -> Any:
        """`ok` or `malformed`, and the content. `folder` takes the images that the function returns."""
        try:
            checked = self._binder.validate_python(arguments)
        except ValidationError as error:
            faults = [f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()]
            return "malformed", Content("; ".join(faults))
        return then(lambda: function(**checked), lambda result: ("ok", content_of(result, Path(folder))))

    def _describe(self, parameters: dict[str, Any]) -> Schema:
        """From a docstring in Google's style, of which any part may be missing or free text.

        transformers' `get_json_schema` refuses a missing hint or description, and docstring-parser a free line."""
        summary, *rest = re.split(r"(?m)^(Args|Returns|Raises):\s*$", inspect.getdoc(self.function) or "")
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
    for spec in specs:
        name = spec.rpartition(":")[2]
        _tools[name] = Tool(name, load("tools", spec), f"`tools`: {spec}")


def describe_tools() -> tuple[list[Schema], list[str]]:
    """Their schemas, and the names of the async ones."""
    are_async = [name for name, tool in _tools.items() if inspect.iscoroutinefunction(tool.function)]
    return [tool.schema for tool in _tools.values()], are_async


def call_tool(name: str, arguments: dict[str, Any], folder: str) -> Any:
    return _tools[name].call(_tools[name].function, arguments, folder)
