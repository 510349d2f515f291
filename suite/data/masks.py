"""A chat or a text as tokens, with the ones to train on marked."""

import re
from bisect import bisect_left, bisect_right
from operator import itemgetter
from typing import Any

import numpy as np

from suite.batch.groups import Branch
from suite.common.errors import ConfigError
from suite.config.data import DataSettings
from suite.data.row_notices import RowError
from suite.data.rows import Chat
from suite.data.template import ChatTemplate, TextSpan
from suite.data.tokenizer import Tokenizer
from suite.data.tool_text import ignores_tools, spell_out_tools

_EMPTY_THINK = re.compile(r"<think>\s*</think>\s*")


def unscored(tokens: list[int]) -> Branch:
    return Branch(np.array(tokens, np.int32), np.zeros(len(tokens), bool))


def too_long(max_length: int, detail: str) -> RowError:
    return RowError(f"it is longer than max_length {max_length}; raise that or set `truncation_strategy`", detail)


class Masker:
    """`notes` collects what the user should know about a row that is kept."""

    def __init__(self, tokenizer: Tokenizer, settings: DataSettings, loss_scale: str, max_length: int) -> None:
        self._tokenizer, self._settings, self._max_length = tokenizer, settings, max_length
        self._scale = loss_scale.split("+")

    def prompt(self, chat: Chat, notes: list[str]) -> list[int]:
        if self._tokenizer.template is None and _is_bare(chat, 1):
            return self.raw(chat.messages[0]["content"]).tokens.tolist()
        chat = self._renderable(chat, notes)
        return self._encode(self.template.render(chat, generation_prompt=True)).ids

    def chat(self, chat: Chat, notes: list[str]) -> Branch:
        wants_raw = chat.completes or self._settings.chat_template == "none"
        if self._tokenizer.template is None and wants_raw and _is_bare(chat, 2):
            prompt, answer = (message["content"] for message in chat.messages)
            return self.raw(prompt + answer, scored_from=0 if "all" in self._scale else len(prompt))
        chat = self._renderable(chat, notes)
        text = self.template.render(chat)
        encoding = self._encode(text)
        if len(encoding) > 2 * self._max_length and self._settings.truncation_strategy == "delete":
            # Finding the turns takes a rendering each, which is slow for a chat of thousands.
            raise too_long(self._max_length, f"{len(encoding):,} tokens")
        spans = [self.template.answer_span(chat, text, index) for index in self._trained_turns(chat)]
        if "ignore_empty_think" in self._scale:
            spans = [(m.end() if (m := _EMPTY_THINK.match(text, start)) else start, end) for start, end in spans]
        if not spans:
            raise RowError("none of its turns is trained; check their `loss` and `loss_scale`")
        branch = _marked(encoding, [(0, spans[-1][1])] if "all" in self._scale else spans)
        branch.scored[0] = False
        return branch

    def raw(self, text: str, scored_from: int | None = None, limited: bool = True) -> Branch:
        """Text without a template, with one BOS. If any of it is scored, it also ends with one EOS."""
        encoding = self._encode(text) if limited else self._tokenizer.encode(text)
        # A token of trailing spaces may have the empty span at the text's end.
        branch = _marked(encoding, [] if scored_from is None else [(scored_from, len(text) + 1)])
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

    def _renderable(self, chat: Chat, notes: list[str]) -> Chat:
        if not ignores_tools(self.template.source, chat):
            return chat
        notes.append("the chat template has no place for tools, so they are written into the messages")
        return spell_out_tools(chat)

    def _trained_turns(self, chat: Chat) -> list[int]:
        first = chat.last_round if "last_round" in self._scale else 0
        return [
            index
            for index, message in enumerate(chat.messages)
            if message["role"] == "assistant" and message.get("loss", index >= first)
        ]

    def _encode(self, text: str) -> Any:
        self.refuse_huge(text)
        return self._tokenizer.encode(text)


def _marked(encoding: Any, spans: list[TextSpan]) -> Branch:
    """A token is scored if it overlaps a span."""
    branch = unscored(encoding.ids)
    offsets = encoding.offsets
    for start, end in spans:
        first = bisect_right(offsets, start, key=itemgetter(1))
        branch.scored[first : bisect_left(offsets, end, key=itemgetter(0))] = True
    return branch


def _is_bare(chat: Chat, turns: int) -> bool:
    """The row gave its prompt as a string, and there is no system prompt or tool to place."""
    return chat.text is not None and len(chat.messages) == turns and not chat.tools
