"""A chat or a text as tokens, with the ones to train on marked."""

import re

import numpy as np

from suite.batch.groups import Array, Branch
from suite.common.errors import ConfigError
from suite.config.data import DataSettings
from suite.data.dialect import Dialect
from suite.data.rendering import Rendering, TextSpan, losses
from suite.data.row_notices import RowError
from suite.data.rows import Chat
from suite.data.template import ChatTemplate
from suite.data.tokenizer import Tokenizer
from suite.data.windows import Encoded

_EMPTY_THINK = re.compile(r"<think>\s*</think>\s*")


def unscored(tokens: list[int] | Array) -> Branch:
    return Branch(np.array(tokens, np.int32), np.zeros(len(tokens), bool))


def too_long(max_length: int, detail: str) -> RowError:
    return RowError(f"it is longer than max_length {max_length}; raise that or set `truncation_strategy`", detail)


class Masker:
    """`notes` collects what the user should know about a row that is kept."""

    def __init__(self, tokenizer: Tokenizer, settings: DataSettings, loss_scale: str, max_length: int) -> None:
        self._tokenizer, self._settings, self._max_length = tokenizer, settings, max_length
        self._scale = loss_scale.split("+")

    def prompt(self, chat: Chat, notes: list[str]) -> Array:
        if self._tokenizer.template is None and _is_bare(chat, 1):
            return self.raw(chat.messages[0]["content"]).tokens
        chat = self._adapted(chat, notes)
        rendering = Rendering(self.template, chat, generation_prompt=True)
        tokens = self._encode(rendering.text).ids
        notes += losses(rendering.written([]), chat)
        return tokens

    def chat(self, chat: Chat, notes: list[str], as_generated: bool = True) -> Branch:
        wants_raw = chat.completes or self._settings.chat_template == "none"
        if self._tokenizer.template is None and wants_raw and _is_bare(chat, 2):
            question, answer = chat.messages
            prompt = question["content"]
            whole = prompt + Dialect(knows_think=True).adapt(Chat([answer]), notes).messages[0]["content"]
            return self.raw(whole, scored_from=0 if "all" in self._scale else len(prompt))
        chat = self._adapted(chat, notes)
        rendering = Rendering(self.template, chat)
        encoded = self._encode(rendering.text)
        if len(encoded.ids) > 2 * self._max_length and self._settings.truncation_strategy == "delete":
            # Finding the turns takes a rendering each, which is slow for a chat of thousands.
            raise too_long(self._max_length, f"{len(encoded.ids):,} tokens")
        if not (trained := self._trained_turns(chat)):
            raise RowError("none of its turns is trained; check their `loss` and `loss_scale`")
        answers = [index for index, message in enumerate(chat.messages) if message["role"] == "assistant"]
        skipped = [index for index in answers if index not in trained and "all" in self._scale]
        written = (rendering.as_generated if as_generated else rendering.written)(trained + skipped)
        notes += losses(written, chat)
        text, spans = written.text, [written.spans[index] for index in trained]
        encoded = encoded if text == rendering.text else self._encode(text)
        if "ignore_empty_think" in self._scale:
            spans = [(m.end() if (m := _EMPTY_THINK.match(text, start)) else start, end) for start, end in spans]
        scored = _overlap(encoded, [(0, spans[-1][1])] if "all" in self._scale else spans)
        scored &= ~_overlap(encoded, [written.spans[index] for index in skipped])
        scored[0] = False
        return Branch(encoded.ids, scored)

    def raw(self, text: str, scored_from: int | None = None, limited: bool = True) -> Branch:
        """Text without a template, with one BOS. If any of it is scored, it also ends with one EOS."""
        encoded = self._encode(text) if limited else self._tokenizer.locate(text)
        # A token of trailing spaces may have the empty span at the text's end.
        branch = Branch(encoded.ids, _overlap(encoded, [] if scored_from is None else [(scored_from, len(text) + 1)]))
        opening, eos = self._tokenizer.opening, self._tokenizer.eos_token_id
        head = [] if branch.tokens[: len(opening)].tolist() == opening else opening
        tail = [] if scored_from is None or branch.tokens[-1:].tolist() == [eos] else [eos]
        tokens = np.concatenate([head, branch.tokens, tail]).astype(np.int32)
        scored = np.concatenate([[False] * len(head), branch.scored, [True] * len(tail)]).astype(bool)
        if not len(tokens):
            raise RowError("its text gives no tokens")
        scored[0] = False
        return Branch(tokens, scored)

    @property
    def template(self) -> ChatTemplate:
        if self._tokenizer.template is None:
            raise ConfigError(
                "The model has no chat template, and these rows need one. Set `chat_template` to plain "
                "(works with any tokenizer), to chatml (if it has <|im_start|>), or to a .jinja file. "
                "With `chat_template: none`, a lone prompt and its answer are joined as they are."
            )
        return self._tokenizer.template

    def refuse_huge(self, text: str) -> None:
        """Saves tokenising megabytes only to drop them."""
        if self._settings.truncation_strategy != "delete" or len(text) < 2**16:
            return
        if len(text) > self._max_length * self._tokenizer.longest_token:
            raise too_long(self._max_length, f"{len(text):,} characters")

    def _adapted(self, chat: Chat, notes: list[str]) -> Chat:
        if any(
            message["role"] == "user" and self.template.is_rendered(message["content"]) for message in chat.messages
        ):
            notes.append("its prompt is in a chat format already, and is templated again; set `chat_template: none`")
        return self.template.dialect.adapt(chat, notes)

    def _trained_turns(self, chat: Chat) -> list[int]:
        first = chat.last_round if "last_round" in self._scale else 0
        return [
            index
            for index, message in enumerate(chat.messages)
            if message["role"] == "assistant" and message.get("loss", index >= first)
        ]

    def _encode(self, text: str) -> Encoded:
        self.refuse_huge(text)
        return self._tokenizer.locate(text)


def _overlap(encoded: Encoded, spans: list[TextSpan]) -> Array:
    """Whether each token overlaps a span."""
    inside = np.zeros(len(encoded.ids), bool)
    for start, end in spans:
        inside[np.searchsorted(encoded.ends, start, "right") : np.searchsorted(encoded.starts, end)] = True
    return inside


def _is_bare(chat: Chat, turns: int) -> bool:
    """The row gave its prompt as a string, and there is no system prompt or tool to place."""
    return chat.text is not None and len(chat.messages) == turns and not chat.tools
