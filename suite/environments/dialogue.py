"""An episode's text: the calls in the model's turns, and what the chat template puts between the turns."""

import re

import numpy as np

from suite.common.errors import ConfigError
from suite.data import dialect
from suite.data.image_text import MARK
from suite.data.messages import ChatMessage, turn
from suite.data.rendering import NO_END, Rendering
from suite.data.row_images import ShownImages
from suite.data.row_notices import RowError
from suite.data.rows import Chat
from suite.data.tokenizer import Tokenizer
from suite.environments.calls import Format, Schema, ToolCall, formats, hermes

# Letters and digits pass through every template filter unchanged.
_MARK, _QUOTE = "hetsuitemark7f3a", "hetsuitequote7f3a"
_NO_IMAGES = ShownImages()


class Dialogue:
    def __init__(self, tokenizer: Tokenizer, tools: list[Schema]) -> None:
        if tokenizer.template is None:
            raise ConfigError(
                "Conversations of several turns need a chat template, and the model has none. Set `chat_template` to "
                "plain, to chatml (if it has <|im_start|>), or to a .jinja file."
            )
        self._tokenizer, self._template = tokenizer, tokenizer.template
        self.tools = tools
        self._tools = {tool["function"]["name"]: tool for tool in tools}
        self._specials = sorted([*tokenizer.special_texts, _QUOTE], key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, self._specials)))
        try:
            self._formats = self._find_formats() if tools else []
            self.between([tool_message(ToolCall(next(iter(self._tools))), 0, "1") if tools else turn("user", "?")])
        except RowError as error:
            raise ConfigError(
                f"A conversation of several turns cannot be written: {error.reason}. {error.detail}".strip()
            ) from None

    @staticmethod
    def with_observation(messages: list[ChatMessage], observation: str) -> list[ChatMessage]:
        """A row's prompt, with an environment's first words added to the user's."""
        *earlier, last = messages
        if last["role"] == "user":
            return [*earlier, last | {"content": f"{last['content']}\n\n{observation}"}]
        return [*messages, turn("user", observation)]

    def opening(self, messages: list[ChatMessage], observation: str, shown: ShownImages = _NO_IMAGES) -> list[int]:
        """`shown` has the images of both."""
        if observation:
            messages = self.with_observation(messages, self._quoted(observation, shown))
        return self._marked(self._encode(self._render(Chat(shown.in_messages(messages), self.tools or None))), shown)

    def prompt(self, messages: list[ChatMessage], shown: ShownImages = _NO_IMAGES) -> list[int]:
        """For the next turn of a conversation that came as text. All but the model's own turns are only text."""
        quoted = [each if each["role"] == "assistant" else self._as_text(each, shown) for each in messages]
        return self.opening(quoted, "", shown)

    def read(self, tokens: list[int], first_call: int) -> tuple[ChatMessage, list[ToolCall]]:
        """A turn as rewards see it, and its calls. Those that it only considers in its reasoning do not count."""
        ended = tokens[-1] in self._tokenizer.stop_tokens
        (plain,) = self._tokenizer.decode([tokens])
        if not (self._formats and ended):
            return turn("assistant", plain), []
        reasoning, closing, text = self._tokenizer.spell(tokens[:-1]).rpartition("</think>")
        readings = [read(text, self._tools) for read in self._formats]
        said, calls = max(readings, key=lambda reading: (_are_whole(reading[1]), bool(reading[1])))
        if not _are_whole(calls):
            return turn("assistant", plain), calls
        listed = [_listed(call, number) for number, call in enumerate(calls, first_call)]
        return turn("assistant", (reasoning + closing + said).strip()) | {"tool_calls": listed}, calls

    def between(self, replies: list[ChatMessage], shown: ShownImages = _NO_IMAGES, has_ended: bool = True) -> list[int]:
        """The tokens from a turn's end to the start of the next. Unless it `has_ended`, a stop token leads them.

        They are cut from a stand-in conversation. The real one is never rendered: that would tokenise the model's
        turns again, and some templates rewrite them.
        """
        answer = turn("assistant", _MARK)
        if replies[0]["role"] == "tool":
            results = [reply for reply in replies if reply["role"] == "tool"]
            calls = [ToolCall(reply["name"], {"x": _MARK if reply is results[-1] else ""}) for reply in results]
            listed = [
                _listed(call, 0) | {"id": reply["tool_call_id"]} for call, reply in zip(calls, results, strict=True)
            ]
            answer = turn("assistant", "") | {"tool_calls": listed}
        quoted = [self._as_text(reply, shown) for reply in replies]
        if replies[0]["role"] == "tool":  # few templates take images there, so they are written in afterwards
            text = shown.in_text(self._render(Chat([turn("user", "?"), answer, *quoted])), self._template)
        else:
            text = self._render(Chat([turn("user", "?"), answer, *shown.in_messages(quoted)]))
        if not (stop := self._template.marks.end.search(text, text.find(_MARK))):
            raise RowError(NO_END)
        if any(each["role"] == "system" and each["content"].strip() not in text[stop.start() :] for each in quoted):
            raise RowError("the chat template has no place for a system message between turns")
        # Encoded after the stop token, since SentencePiece would start a text of its own with a space.
        return self._marked(self._encode(text[stop.start() :])[len(self._encode(stop[0])) if has_ended else 0 :], shown)

    def _find_formats(self) -> list[Format]:
        """Those that read a call back as the template writes it."""
        if not self._template.dialect.writes_calls:
            return [hermes]
        call = ToolCall(dialect.TOOL, {"x": "1.10"})  # text, which a careless reader would make a number
        answer = turn("assistant", "") | {"tool_calls": [_listed(call, 0)]}
        whole = Rendering(self._template, Chat([dialect.QUESTION, answer, dialect.REPLY], dialect.TOOLS)).written([1])
        written = self._template.marks.end.sub("", whole.text[slice(*whole.spans[1])]).rpartition("</think>")[2]
        tools = {dialect.TOOL: dialect.TOOLS[0]}
        if fitting := [
            read for read in formats(self._tokenizer.response_template) if read(written, tools)[1] == [call]
        ]:
            return fitting
        raise ConfigError(
            f"`tools`: the chat template writes a call as {written.replace(dialect.TOOL, 'NAME')!r}, which is none of "
            "the formats in docs/tools.md. Give the tokenizer a `response_template` that reads it, or set "
            "`chat_template` to chatml, to plain or to a template with one of them."
        )

    def _render(self, chat: Chat) -> str:
        return self._template.render(self._template.dialect.adapt(chat, []), generation_prompt=True)

    def _as_text(self, message: ChatMessage, shown: ShownImages) -> ChatMessage:
        return message | {"content": self._quoted(message["content"], shown)}

    def _quoted(self, text: str, shown: ShownImages) -> str:
        """With stand-ins for what looks like a special token, so that a tool's text cannot end its own turn."""

        def stand_in(match: re.Match[str]) -> str:
            return MARK if shown.images and match[0] == MARK else f"{_QUOTE}{self._specials.index(match[0])}q"

        return self._special.sub(stand_in, text)

    @staticmethod
    def _marked(tokens: list[int], shown: ShownImages) -> list[int]:
        return shown.marked(np.array(tokens, np.int32)).tolist() if shown.images else tokens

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


def _are_whole(calls: list[ToolCall]) -> bool:
    return bool(calls) and not any(call.problem for call in calls)


def _listed(call: ToolCall, number: int) -> ChatMessage:
    return {"type": "function", "id": _call_id(number), "function": {"name": call.name, "arguments": call.arguments}}


def _call_id(number: int) -> str:
    return f"call{number:05}"  # Mistral's templates demand nine letters or digits
