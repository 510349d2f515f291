"""The form in which a chat template wants contents, reasoning and tools, found by having it render stand-ins."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

from suite.data.messages import REASONING, ChatMessage, turn
from suite.data.rows import Chat
from suite.data.tool_text import list_tools, spell_out_tools

# Letters and digits pass through every template filter unchanged.
ASKED, THOUGHT, SAID, ARGUMENT, RESULT, TOOL = (f"hetsuite7f3a{letter}" for letter in "abcdef")
QUESTION = turn("user", ASKED)
ANSWER = turn("assistant", SAID)
CALL = turn("assistant", "") | {
    "tool_calls": [{"type": "function", "id": "call00000", "function": {"name": TOOL, "arguments": {"x": ARGUMENT}}}]
}
REPLY = turn("tool", RESULT) | {"name": TOOL, "tool_call_id": "call00000"}
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "Text."}}, "required": ["x"]}
TOOLS = [{"type": "function", "function": {"name": TOOL, "description": "A tool.", "parameters": _PARAMETERS}}]

THINK_BLOCK = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)


@dataclass(frozen=True)
class Dialect:
    takes_parts: bool = False  # a content is a list of typed parts, not a string
    arguments_as_text: bool = False
    writes_calls: bool = False
    lists_tools: bool = False
    reasoning_key: str | None = None  # the field of a message from which it takes reasoning
    reads_think_blocks: bool = False  # it takes reasoning from the content just as from that field
    knows_think: bool = False

    @classmethod
    def find(cls, render: Callable[[Self, Chat], str], source: str) -> Self:
        """`render` gives no text for a chat that the template rejects."""
        found = cls(knows_think="think>" in source)
        exchange = Chat([QUESTION, ANSWER])
        if SAID not in render(found, exchange) and SAID in render(parts := replace(found, takes_parts=True), exchange):
            found = parts
        for as_text in (False, True):
            text = render(replace(found, arguments_as_text=as_text), Chat([QUESTION, CALL, REPLY], TOOLS))
            if ARGUMENT in text and RESULT in text:
                found = replace(found, writes_calls=True, arguments_as_text=as_text)
                break
        found = replace(found, lists_tools=TOOL in render(found, Chat([QUESTION], TOOLS)))
        for key in REASONING:
            text = render(found, Chat([QUESTION, ANSWER | {key: THOUGHT}]))
            if THOUGHT in text:
                inline = render(found, Chat([QUESTION, turn("assistant", think_block(THOUGHT) + SAID)]))
                alike = "".join(inline.split()) == "".join(text.split())
                return replace(found, reasoning_key=key, reads_think_blocks=alike)
        return found

    def adapt(self, chat: Chat, notes: list[str]) -> Chat:
        """Put tools and reasoning where the template finds them. Where it has no place, they become text."""
        adapted = replace(chat, messages=[self._with_reasoning(message, notes) for message in chat.messages])
        spells_calls = not self.writes_calls and any("tool_calls" in m or m["role"] == "tool" for m in chat.messages)
        spells_tools = not self.lists_tools and bool(chat.tools)
        if spells_calls or spells_tools:
            notes.append("the chat template has no place for tools, so they are written into the messages")
        adapted = spell_out_tools(adapted) if spells_calls else adapted
        return list_tools(adapted) if spells_tools else adapted

    def _with_reasoning(self, message: ChatMessage, notes: list[str]) -> ChatMessage:
        if message["role"] != "assistant":
            return message
        given = "\n\n".join(dict.fromkeys(message[key] for key in REASONING if message.get(key, "").strip()))
        block = THINK_BLOCK.match(message["content"])
        rest = {key: value for key, value in message.items() if key not in REASONING}
        if given and self.reasoning_key:
            return rest | {self.reasoning_key: given}
        if given and not (block and given.strip() in block[1]):
            if not self.knows_think:
                notes.append("the chat template has no place for reasoning, so it opens the answer, in <think> tags")
            return rest | {"content": think_block(given) + message["content"]}
        if block and self.reasoning_key and not self.reads_think_blocks:
            reasoning = {self.reasoning_key: block[1].strip()} if block[1].strip() else {}
            return rest | reasoning | {"content": message["content"][block.end() :]}
        return message

    def as_given(self, message: ChatMessage) -> dict[str, Any]:
        """A message with the types that the template expects."""
        if self.takes_parts and isinstance(message["content"], str):
            message = message | {"content": [{"type": "text", "text": message["content"]}]}
        if self.arguments_as_text and "tool_calls" in message:
            message = message | {"tool_calls": [_with_text_arguments(call) for call in message["tool_calls"]]}
        return message


def think_block(reasoning: str) -> str:
    return f"<think>\n{reasoning.strip()}\n</think>\n\n"


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
    return call | {"function": call["function"] | {"arguments": arguments}}
