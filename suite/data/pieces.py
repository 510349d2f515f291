"""A chat's pieces of text, each with a mark of its own. Rendering the marked chat shows where each piece went."""

import re
from dataclasses import replace
from typing import Any, NamedTuple

from suite.data.messages import REASONING, ChatMessage
from suite.data.rows import Chat

MARK = "HETSUITEMARK7f3a"  # letters and digits pass through every template filter unchanged
_NUMBERED = re.compile(rf"{MARK}(\d+)x")
_KINDS = {"system": "system prompt", "user": "user's turn", "tool": "tool result"}


class Piece(NamedTuple):
    turn: int
    kind: str  # in the words of a notice
    text: str

    def is_in(self, rendered: str) -> bool:
        """A template may trim or escape text, but must keep its words."""
        return self.text.strip() in rendered or all(word in rendered for word in set(re.findall(r"\w+", self.text)))


class MarkedChat:
    def __init__(self, chat: Chat) -> None:
        self._pieces: list[Piece] = []
        self.chat = replace(chat, messages=[self._message(*numbered) for numbered in enumerate(chat.messages)])

    def places(self, rendered: str) -> list[tuple[Piece, int | None]]:
        """Each piece, and where the rendering of the marked chat first has its mark."""
        found = {int(mark[1]): mark.start() for mark in reversed(list(_NUMBERED.finditer(rendered)))}
        return [(piece, found.get(number)) for number, piece in enumerate(self._pieces)]

    def _message(self, turn: int, message: ChatMessage) -> ChatMessage:
        marked = dict(message)
        calls = message.get("tool_calls", [])
        if message["role"] == "assistant":
            marked["content"] = self._answer(turn, message["content"], has_calls=bool(calls))
        elif first_word := re.match(r"\s*\S+", message["content"]):
            # Not at either end, since templates test how a content starts and ends.
            mark = self._mark(turn, _KINDS[message["role"]], message["content"])
            marked["content"] = first_word[0] + mark + message["content"][first_word.end() :]
        for key in message.keys() & REASONING:
            marked[key] = self._value(turn, "reasoning", message[key])
        if "name" in message and message["role"] != "tool":
            marked["name"] = self._value(turn, "speaker's name", message["name"])
        if calls:
            marked["tool_calls"] = [c | {"function": self._value(turn, "tool call", c["function"])} for c in calls]
        return marked

    def _answer(self, turn: int, content: str, has_calls: bool) -> str:
        """Templates cut an answer at its think tags, so the text between any two is a piece."""
        reasoning, closing, answer = content.rpartition("</think>")
        parts = re.split(r"(</?think>)", reasoning)
        parts[::2] = [self._value(turn, "reasoning", part) for part in parts[::2]]
        if answer.strip() or has_calls:
            return "".join(parts) + closing + self._value(turn, "answer", answer)
        return "".join(parts) + closing + answer + self._mark(turn, "answer", "")  # to find the turn's end by

    def _value(self, turn: int, kind: str, value: Any) -> Any:
        """With a mark at the end of each text in it."""
        if isinstance(value, dict):
            return {key: self._value(turn, kind, item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._value(turn, kind, item) for item in value]
        if not isinstance(value, str) or not (trimmed := value.rstrip()):
            return value
        return trimmed + self._mark(turn, kind, value) + value[len(trimmed) :]

    def _mark(self, turn: int, kind: str, text: str) -> str:
        self._pieces.append(Piece(turn, kind, text))
        return f"{MARK}{len(self._pieces) - 1}x"
