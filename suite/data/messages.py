"""Chats in OpenAI's and ShareGPT's forms, brought into the one form that chat templates read."""

import json
import re
from typing import Any

from suite.data.columns import as_flag, as_text, canonical, is_blank, structured
from suite.data.row_notices import RowError, brief
from suite.data.unread import matters

# `role` and `content`, and perhaps `tool_calls`, `loss` and fields that only the template reads.
ChatMessage = dict[str, Any]

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "bot", "model", "chatgpt"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "tool_response", "ipython"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
}
_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
REASONING = ("reasoning_content", "thinking", "reasoning")
_PASSED_ON = ("name", "tool_call_id", *REASONING)
_CONTENT = ("content", "value", "text")
# How other tools say whether a turn is trained, and the value that means yes.
_MASKS = {
    **dict.fromkeys(("loss", "weight", "loss_scale", "loss_mask", "step_loss_mask"), True),
    **dict.fromkeys(("train", "training", "trainable"), True),
    "masked": False,
}
_ROUND = {"system": "system", "human": "user", "assistant": "assistant"}
_READ = {"role", "from", "tool_calls", "function_call", *_PASSED_ON, *_MASKS}


def turn(role: str, content: str) -> ChatMessage:
    return {"role": role, "content": content}


def as_messages(prompt: str | list[ChatMessage] | None, system: str | None) -> list[ChatMessage]:
    """A row's prompt as the model was shown it. `system` is for rows that have none."""
    messages = [turn("user", prompt or "")] if not isinstance(prompt, list) else prompt
    return [turn("system", system), *messages] if system and messages[0]["role"] != "system" else messages


def as_turns(value: Any) -> list[Any] | None:
    """The turns in a cell that may hold either text or a chat."""
    if not value or (isinstance(value, str) and not _LIST_OF_OBJECTS.match(value)):
        return None
    if isinstance(value, list) and isinstance(value[0], str) and not value[0].startswith('{"'):
        return None
    turns = _objects(value)
    if not isinstance(turns[0], dict):
        return None
    fields = {canonical(key): field for key, field in turns[0].items()}
    role = str(fields.get("role", fields.get("from", ""))).strip().lower()
    # Text that happens to be JSON, such as an answer [{"from": "Oslo"}], must stay text.
    is_turn = role in _ROLES and {"content", "value"} & set(fields) if isinstance(value, str) else role
    return turns if is_turn or {"human", "assistant"} <= set(fields) else None


def read_messages(value: Any, notes: list[str]) -> list[ChatMessage]:
    turns = _objects(value)
    if not all(isinstance(item, dict) for item in turns):
        raise RowError("its messages are not a list of objects with `role` and `content`", brief(value))
    messages: list[ChatMessage] = []
    for item in turns:
        fields = {canonical(key): field for key, field in item.items() if field is not None}
        read = _ROUND.keys() if "human" in fields else {*_READ, next((key for key in _CONTENT if key in fields), "")}
        if unread := sorted(key for key in fields.keys() - read if matters(key, fields[key])):
            notes.append(
                f"a message's keys {brief(unread)} are not read; move their text into `content`, or remove them"
            )
        if "human" in fields:
            messages += [turn(role, _content(fields[key])) for key, role in _ROUND.items() if key in fields]
            continue
        message = _message(fields)
        if message["role"] in ("user", "tool", "system") and fields.get("loss", fields.get("train")) is True:
            notes.append("a turn that is not the assistant's asks to be trained, which takes `loss_scale: all`")
        if message["role"] != "call":
            messages.append(message)
            continue
        # ShareGPT and ms-swift give each call a turn of its own.
        if not messages or messages[-1]["role"] != "assistant":
            messages.append(message | turn("assistant", ""))
        messages[-1] |= {key: message[key] for key in ("loss", *REASONING) if key in message}
        messages[-1].setdefault("tool_calls", []).extend(_calls(message["content"]))
    return messages


def _message(fields: dict[str, Any]) -> ChatMessage:
    given = fields.get("role", fields.get("from"))
    if (role := _ROLES.get(str(given).strip().lower())) is None:
        raise RowError("a message has an unknown role; use system, user, assistant or tool", brief(given))
    content = next((fields[key] for key in _CONTENT if key in fields), None)
    calls = fields.get("tool_calls") or fields.get("function_call")
    if content is None and not calls:
        raise RowError("a message has no `content`; add it", brief(fields))
    if role in ("tool", "call") and isinstance(content, dict | list) and not _is_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    parts = content if isinstance(content, list) else []
    if thoughts := [part for part in parts if _is_thought(part)]:
        content = [part for part in parts if not _is_thought(part)]
    message = turn(role, "" if content is None else _content(content))
    message |= {key: as_text(fields[key], f"`{key}`") for key in _PASSED_ON if key in fields}
    if thoughts:
        given = [message.get("reasoning_content", ""), *(_content(_part_text(part)) for part in thoughts)]
        message["reasoning_content"] = "\n\n".join(filter(None, given))
    if calls:
        message["tool_calls"] = _calls(calls)
    for key, trained in _MASKS.items():
        if key in fields:
            message["loss"] = message.get("loss", True) and as_flag(fields[key], f"message's `{key}`") == trained
    return message


def _is_parts(content: Any) -> bool:
    return isinstance(content, list) and all(
        isinstance(part, dict) and ("text" in part or part.get("type") == "text") for part in content
    )


def _is_thought(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in REASONING


def _part_text(part: Any) -> Any:
    """It lies under `text`. A part that says its type may have it under that, `value` or `content`."""
    if not isinstance(part, dict):
        return part
    typed = part.get("type") in ("text", "input_text", "output_text", *REASONING)
    keys = ("text", part["type"], "value", "content") if typed else ("text",)
    return next((part[key] for key in keys if part.get(key) is not None), None)


def _content(content: Any) -> str:
    if not isinstance(content, list):
        return as_text(content, "message content")
    for part in content:
        if not isinstance(_part_text(part), str):
            raise RowError("a message has a part that is neither text nor an image; remove it", brief(part))
    return "".join(map(_part_text, content))


def _objects(value: Any) -> list[Any]:
    parsed = structured(value)
    return [structured(item) for item in (parsed if isinstance(parsed, list) else [parsed])]


def _function(item: Any, what: str) -> dict[str, Any]:
    function = item.get("function", item) if isinstance(item, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RowError(f"a {what} is not an object with a `name`", brief(item))
    return function


def _calls(value: Any) -> list[dict[str, Any]]:
    """Arguments become objects, since some templates would escape a JSON string a second time."""
    calls = []
    for item in _objects(value):
        function = _function(item, "tool call")
        given = function.get("arguments", function.get("parameters"))
        arguments = {} if is_blank(given) else structured(given)
        if not isinstance(arguments, dict):
            raise RowError("a tool call's arguments are not a JSON object", brief(given))
        call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
        calls.append(call | ({"id": item["id"]} if item.get("id") else {}))
    return calls


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    items = [] if value is None else _objects(value)
    return [{"type": "function", "function": _function(item, "tool")} for item in items] or None
