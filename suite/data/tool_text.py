"""Tools and their calls as plain text, for chat templates that would leave them out."""

import json
from dataclasses import replace
from typing import Any

from suite.data.messages import ChatMessage, turn
from suite.data.rows import Chat


def spell_out_tools(chat: Chat) -> Chat:
    """The tags are those of the Hermes format, which inference servers can parse."""
    messages: list[ChatMessage] = []
    for index, message in enumerate(chat.messages):
        if message["role"] != "tool":
            calls = [_tagged("tool_call", _json(call["function"])) for call in message.get("tool_calls", [])]
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            messages.append(rest | {"content": "\n".join(filter(None, [message["content"], *calls]))})
        elif index and chat.messages[index - 1]["role"] == "tool":
            messages[-1]["content"] += "\n" + _tagged("tool_response", message["content"])
        else:
            messages.append(turn("user", _tagged("tool_response", message["content"])) | {"from_tool": True})
    return replace(chat, messages=messages)


def list_tools(chat: Chat) -> Chat:
    """At the end of the system prompt."""
    messages = list(chat.messages)
    listing = "You may call these tools:\n" + _tagged("tools", "\n".join(map(_json, chat.tools or ())))
    system = [messages.pop(0)["content"]] if messages[0]["role"] == "system" else []
    return replace(chat, messages=[turn("system", "\n\n".join([*system, listing])), *messages], tools=None)


def _tagged(tag: str, text: str) -> str:
    return f"<{tag}>\n{text}\n</{tag}>"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
