"""An episode's text: the calls in the model's turns, and what the chat template puts between the turns."""

import re

from suite.common.errors import ConfigError
from suite.data.messages import ChatMessage, turn
from suite.data.row_notices import RowError
from suite.data.rows import Chat
from suite.data.tokenizer import Tokenizer
from suite.data.tool_text import ignores_tools, spell_out_tools
from suite.environments.calls import FORMATS, Format, Schema, ToolCall, hermes

# Letters and digits pass through every template filter unchanged.
_MARK, _QUOTE = "hetsuitemark7f3a", "hetsuitequote7f3a"


class Dialogue:
    def __init__(self, tokenizer: Tokenizer, tools: list[Schema]) -> None:
        if tokenizer.template is None:
            raise ConfigError(
                "`tools` and `environment` need a chat template, and the model has none. Set `chat_template` to "
                "plain, to chatml (if it has <|im_start|>), or to a .jinja file."
            )
        self._tokenizer, self._template = tokenizer, tokenizer.template
        self._tools = {tool["function"]["name"]: tool for tool in tools}
        self._specials = sorted([*tokenizer.special_texts, _QUOTE], key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, self._specials)))
        try:
            self._format = self._find_format() if tools else None
            self.between([tool_message(ToolCall(next(iter(self._tools))), 0, "1") if tools else turn("user", "?")])
        except RowError as error:
            raise ConfigError(
                f"A conversation of several turns cannot be written: {error.reason}. {error.detail}".strip()
            ) from None

    def opening(self, messages: list[ChatMessage], observation: str) -> list[int]:
        """A row's prompt, with an environment's first words added to the user's."""
        *earlier, last = messages
        if last["role"] == "user":
            messages = [*earlier, last | {"content": f"{last['content']}\n\n{self._quoted(observation)}"}]
        else:
            messages = [*messages, turn("user", self._quoted(observation))]
        return self._encode(self._render(Chat(messages, list(self._tools.values()) or None)))

    def read(self, tokens: list[int], first_call: int) -> tuple[ChatMessage, list[ToolCall]]:
        """A turn as rewards see it, and its calls. Those that it only considers in its reasoning do not count."""
        ended = tokens[-1] in self._tokenizer.stop_tokens
        (plain,) = self._tokenizer.decode([tokens])
        if not (self._format and ended):
            return turn("assistant", plain), []
        reasoning, closing, text = self._tokenizer.spell(tokens[:-1]).rpartition("</think>")
        said, calls = self._format(text, self._tools)
        if not calls or any(call.problem for call in calls):
            return turn("assistant", plain), calls
        listed = [_listed(call, number) for number, call in enumerate(calls, first_call)]
        return turn("assistant", (reasoning + closing + said).strip()) | {"tool_calls": listed}, calls

    def between(self, replies: list[ChatMessage]) -> list[int]:
        """The tokens from after a turn's stop token to the start of the next turn.

        They are cut from a stand-in conversation. The real one is never rendered: that would tokenise the model's
        turns again, and some templates rewrite them.
        """
        answer = turn("assistant", _MARK)
        if replies[0]["role"] == "tool":
            calls = [ToolCall(reply["name"], {"x": _MARK if reply is replies[-1] else ""}) for reply in replies]
            listed = [
                _listed(call, 0) | {"id": reply["tool_call_id"]} for call, reply in zip(calls, replies, strict=True)
            ]
            answer = turn("assistant", "") | {"tool_calls": listed}
        quoted = [reply | {"content": self._quoted(reply["content"])} for reply in replies]
        text = self._render(Chat([turn("user", "?"), answer, *quoted]))
        stop, rest = self._template.after_answer(text, text.find(_MARK))
        # Encoded after the stop token, since SentencePiece would start a text of its own with a space.
        return self._encode(stop + rest)[len(self._encode(stop)) :]

    def _find_format(self) -> Format:
        """The one that reads a call back as the template writes it."""
        call = ToolCall(next(iter(self._tools)), {"x": _MARK})
        answer = turn("assistant", "") | {"tool_calls": [_listed(call, 0)]}
        chat = Chat([turn("user", "?"), answer, tool_message(call, 0, "1")], list(self._tools.values()))
        if ignores_tools(self._template.source, chat):
            return hermes
        text = self._template.render(chat)
        start, end = self._template.answer_span(chat, text, 1)
        written = text[start:end].removesuffix(self._template.after_answer(text, start)[0])
        for candidate in FORMATS:
            if candidate(written.rpartition("</think>")[2], self._tools)[1] == [call]:
                return candidate
        raise ConfigError(
            f"`tools`: the chat template writes a call as {written.replace(_MARK, '...')!r}, which is none of the "
            "formats in docs/tools.md. Set `chat_template` to chatml, to plain or to a template with one of them."
        )

    def _render(self, chat: Chat) -> str:
        renderable = spell_out_tools(chat) if ignores_tools(self._template.source, chat) else chat
        return self._template.render(renderable, generation_prompt=True)

    def _quoted(self, text: str) -> str:
        """With stand-ins for what looks like a special token, so that a tool's text cannot end its own turn."""
        return self._special.sub(lambda match: f"{_QUOTE}{self._specials.index(match[0])}q", text)

    def _encode(self, text: str) -> list[int]:
        first, *rest = re.split(rf"{_QUOTE}(\d+)q", text)
        tokens = self._tokenizer.encode(first).ids
        for index, following in zip(rest[::2], rest[1::2], strict=True):
            tokens += self._tokenizer.encode_literally(self._specials[int(index)])
            tokens += self._tokenizer.encode(following).ids
        return tokens


def tool_message(call: ToolCall, number: int, text: str) -> ChatMessage:
    name = call.name if re.fullmatch(r"\w{1,64}", call.name) else "unknown"
    return turn("tool", text) | {"name": name, "tool_call_id": _call_id(number)}


def _listed(call: ToolCall, number: int) -> ChatMessage:
    return {"type": "function", "id": _call_id(number), "function": {"name": call.name, "arguments": call.arguments}}


def _call_id(number: int) -> str:
    return f"call{number:05}"  # Mistral's templates demand nine letters or digits
