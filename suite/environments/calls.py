"""Reading tool calls from a model's text. They are only ever parsed as data."""

# ruff: noqa: RUF001 - DeepSeek's tokens have full-width bars

import ast
import json
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from suite.data.lines import check_value
from suite.data.messages import REASONING
from suite.data.row_notices import RowError

Schema = dict[str, Any]  # a tool as chat templates take it
_PYTHON = "it must have the form NAME(KEY=VALUE), with literal values"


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
        pairs = re.findall(r"<parameter=([^>]*)>\n?(.*?)\n?</parameter>", function[2], re.DOTALL)
        return _typed(function[1], pairs, tools)

    return _tagged(text, read)


def glm(text: str, tools: dict[str, Schema]) -> tuple[str, list[ToolCall]]:
    """<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>"""

    def read(body: str) -> ToolCall:
        pair = re.compile(r"<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>", re.DOTALL)
        if not re.fullmatch(r"[\w.-]+", name := pair.sub("", body).strip()):
            return ToolCall(problem="it must have the form NAME<arg_key>...</arg_key><arg_value>...</arg_value>")
        return _typed(name, pair.findall(body), tools)

    return _tagged(text, read)


def olmo(text: str, _: dict[str, Schema]) -> tuple[str, list[ToolCall]]:
    """<function_calls>NAME(KEY=VALUE)</function_calls>, in Python's syntax, with a line for each call."""
    said, tagged, rest = text.partition("<function_calls>")
    body, closed, after = rest.rpartition("</function_calls>")
    if not closed:
        return said, [ToolCall(problem="it must end with </function_calls>")] if tagged else []
    try:
        with warnings.catch_warnings(action="ignore"):
            statements = ast.parse(body.strip()).body
        return said + after, [_python_call(statement) for statement in statements] or [ToolCall(problem=_PYTHON)]
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return said + after, [ToolCall(problem=_PYTHON)]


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


def described_by(response_template: dict[str, Any]) -> Format:
    """The format that transformers reads with this response template."""
    from transformers.utils.chat_parsing import parse_response

    def read(text: str, tools: dict[str, Schema]) -> tuple[str, list[ToolCall]]:
        try:
            message = parse_response(text, response_template, prefix="", tools=list(tools.values()))
            calls = [_checked(call.get("function", call)) for call in message.get("tool_calls") or ()]
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            return text, [ToolCall(problem=str(error).partition("\n")[0][:200])]
        reasoning = "".join(f"<think>{message[key]}</think>" for key in REASONING if message.get(key))
        return reasoning + str(message.get("content") or ""), calls

    return read


def _json_calls(opening: str, closing: str, **fields: Any) -> dict[str, Any]:
    """A response template for calls whose name is in `opening`, and whose arguments follow as JSON."""
    call = {"name": "{name}", "arguments": "{content}"}
    calls = {"open_pattern": opening, "close": closing, "repeats": True, "content": "json", "transform": call}
    return {"start_anchor": "\0", "fields": {"tool_calls": calls, **fields}}


_GPT_OSS = _json_calls(
    r"to=functions\.(?P<name>[\w.-]+).*?<\|message\|>",
    "<|end|>",
    thinking={"open": "<|channel|>analysis<|message|>", "close": "<|end|>"},
    content={"open": ["<|channel|>final<|message|>", "<|channel|>commentary<|message|>"], "close": "<|end|>"},
)
_BEFORE_DEEPSEEK_CALLS = {"open_pattern": r"\A(?=.)", "close": "<｜tool▁calls▁begin｜>"}
_DEEPSEEK_V3 = _json_calls(
    r"<｜tool▁call▁begin｜>function<｜tool▁sep｜>(?P<name>\S+)\s*```(?:json)?",
    "```<｜tool▁call▁end｜>",
    content=_BEFORE_DEEPSEEK_CALLS,
)
_DEEPSEEK_V3_1 = _json_calls(
    r"<｜tool▁call▁begin｜>(?P<name>[^<]+)<｜tool▁sep｜>",
    "<｜tool▁call▁end｜>",
    content=_BEFORE_DEEPSEEK_CALLS,
)


def formats(own: dict[str, Any] | None) -> list[Format]:
    """All that may fit a model, the one of its tokenizer's `own` response template first."""
    first = [described_by(own)] if own else []
    described = map(described_by, (_GPT_OSS, _DEEPSEEK_V3, _DEEPSEEK_V3_1))
    return [*first, hermes, qwen_coder, glm, mistral, llama, olmo, *described]


def _typed(name: str, pairs: list[tuple[str, str]], tools: dict[str, Schema]) -> ToolCall:
    """Values that are written bare are JSON, unless the tool takes text."""
    parameters = _inner(tools, name, "function", "parameters")
    arguments = {}
    for key, value in pairs:
        parsed = _json(value)
        types = _types(_inner(parameters, "properties", key), parameters)
        is_text = isinstance(parsed, ToolCall) or ("string" in types and not (parsed is None and "null" in types))
        arguments[key] = value if is_text else parsed
    return ToolCall(name, arguments)


def _types(schema: dict[str, Any], root: dict[str, Any]) -> list[Any]:
    """The JSON types that a schema allows. An agent's schemas are not checked, so any part may be amiss."""
    types = []
    for option in [schema, *_listed(schema.get("anyOf")), *_listed(schema.get("oneOf"))]:
        if path := _inner(option).get("$ref"):
            option = _inner(root, *str(path).split("/")[1:])
        option = _inner(option)
        types += _listed(option.get("type"))
        types += ["string" for member in _listed(option.get("enum")) if isinstance(member, str)]
    return types


def _inner(value: Any, *keys: str) -> dict[str, Any]:
    """The object under those keys, or an empty one."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(json.loads(node.id))  # true, false or null


def _python_call(statement: ast.stmt) -> ToolCall:
    match statement:
        case ast.Expr(ast.Call(ast.Name(name), [], keywords)) if all(keyword.arg for keyword in keywords):
            arguments = {each.arg: ast.literal_eval(_JsonConstants().visit(each.value)) for each in keywords}
            return _checked({"name": name, "arguments": arguments})
    return ToolCall(problem=_PYTHON)


def _checked(function: Any) -> ToolCall:
    """A call from another parser, held to what `_json` accepts."""
    return _call(_json(json.dumps(function)))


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
