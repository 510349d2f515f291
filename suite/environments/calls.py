"""Reading tool calls from a model's text. They are only ever parsed as data."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from suite.data.lines import check_value
from suite.data.row_notices import RowError

Schema = dict[str, Any]  # a tool as chat templates take it


@dataclass(frozen=True)
class ToolCall:
    name: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None  # what is wrong with a malformed one


# From a turn's text and the tools by name, to the text without the calls, and the calls.
Format = Callable[[str, dict[str, Schema]], tuple[str, list[ToolCall]]]


def hermes(text: str, _: dict[str, Schema]) -> tuple[str, list[ToolCall]]:
    """Qwen2.5 and Qwen3: <tool_call>{"name": ..., "arguments": {...}}</tool_call>"""
    return _tagged(text, lambda body: _call(_json(body)))


def qwen_coder(text: str, tools: dict[str, Schema]) -> tuple[str, list[ToolCall]]:
    """<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>"""

    def read(body: str) -> ToolCall:
        if not (function := re.fullmatch(r"\s*<function=([^>]*)>(.*)</function>\s*", body, re.DOTALL)):
            return ToolCall(problem="it must have the form <function=NAME>...</function>")
        kinds = tools[function[1]]["function"]["parameters"]["properties"] if function[1] in tools else {}
        arguments = {}
        for key, value in re.findall(r"<parameter=([^>]*)>\n?(.*?)\n?</parameter>", function[2], re.DOTALL):
            parsed = _json(value)
            kind = kinds.get(key, {})
            types = [option.get("type") for option in kind.get("anyOf", [kind])]
            is_text = isinstance(parsed, ToolCall) or ("string" in types and not (parsed is None and "null" in types))
            arguments[key] = value if is_text else parsed
        return ToolCall(function[1], arguments)

    return _tagged(text, read)


def llama(text: str, _: dict[str, Schema]) -> tuple[str, list[ToolCall]]:
    """Llama 3.1 to 3.3: the whole turn is {"name": ..., "parameters": {...}}, perhaps after <|python_tag|>."""
    said, tagged, body = text.partition("<|python_tag|>")
    if tagged:
        return said, [_call(_json(body))]
    if re.match(r'\s*\{\s*("type"\s*:\s*"function"\s*,\s*)?"name"\s*:', text) and re.search(
        '"parameters"|"arguments"', text
    ):
        return "", [_call(_json(text))]
    return text, []


def mistral(text: str, _: dict[str, Schema]) -> tuple[str, list[ToolCall]]:
    """[TOOL_CALLS][{"name": ..., "arguments": {...}}], or in later models [TOOL_CALLS]NAME[ARGS]{...} for each."""
    said, *bodies = text.split("[TOOL_CALLS]")
    calls = []
    for body in bodies:
        if named := re.fullmatch(r"\s*(\w+)(?:\[CALL_ID\]\w*)?\[ARGS\](.*)", body, re.DOTALL):
            arguments = _json(named[2])
            calls.append(
                arguments if isinstance(arguments, ToolCall) else _call({"name": named[1], "arguments": arguments})
            )
        else:
            listed = _json(body)
            calls += map(_call, listed if isinstance(listed, list) and listed else [listed])
    return said, calls


FORMATS: tuple[Format, ...] = (hermes, qwen_coder, mistral, llama)


def _tagged(text: str, read: Callable[[str], ToolCall]) -> tuple[str, list[ToolCall]]:
    said, *bodies = text.split("<tool_call>")
    calls = []
    for body, closed, rest in (body.partition("</tool_call>") for body in bodies):
        calls.append(read(body) if closed else ToolCall(problem="it must end with </tool_call>"))
        said += rest
    return said, calls


def _json(text: str) -> Any:
    """The value, or else the malformed call. msgspec refuses NaN and lone surrogates, which no log could hold."""
    try:
        value = msgspec.json.decode(text)
        check_value(value)
    except msgspec.DecodeError as error:
        return ToolCall(problem=str(error))
    except (RecursionError, RowError):
        return ToolCall(problem="its JSON is nested too deeply")
    return value


def _call(value: Any) -> ToolCall:
    if isinstance(value, ToolCall):
        return value
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        return ToolCall(problem='it must be a JSON object with a "name"')
    arguments = value.get("arguments", value.get("parameters", {}))
    if isinstance(arguments, str):  # as OpenAI's API writes them
        arguments = _json(arguments)
    if not isinstance(arguments, dict):
        return ToolCall(problem="its arguments must be a JSON object")
    return ToolCall(value["name"], arguments)
