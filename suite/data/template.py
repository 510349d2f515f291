"""Renders a whole chat with the model's template, and finds the assistant's turns in that text."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from suite.common.errors import ConfigError
from suite.data.messages import ChatMessage, turn
from suite.data.row_notices import RowError
from suite.data.rows import Chat

TextSpan = tuple[int, int]  # characters, the end excluded

_MARK = "HETSUITEMARK7f3a"  # letters and digits pass through every template filter unchanged
_BUILT_IN = {
    "chatml": (
        "{% for message in messages %}"
        "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
        "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    ),
    "plain": (
        "{% for message in messages %}{{ message.role | capitalize + ':\\n' + message.content }}"
        "{{ eos_token if message.role == 'assistant' else '' }}{{ '\\n' }}"
        "{% endfor %}{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
    ),
}


def template_source(name: str, tokenizer: Any, adds_bos: bool) -> str | None:
    """The Jinja text that the `chat_template` key asks for."""
    if name == "none":
        return None
    if name == "chatml" and not {"<|im_start|>", "<|im_end|>"} <= set(tokenizer.get_added_vocab()):
        raise ConfigError("chat_template: chatml needs the tokens <|im_start|> and <|im_end|>. Use plain.")
    if name in _BUILT_IN:
        return "{{ bos_token }}" + _BUILT_IN[name] if adds_bos else _BUILT_IN[name]
    try:
        return Path(name).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"chat_template: {name} cannot be read: {error}") from None


class ChatTemplate:
    def __init__(self, tokenizer: Any, variables: dict[str, Any], stops: list[str]) -> None:
        self._tokenizer, self._variables = tokenizer, variables
        self.source = str(tokenizer.chat_template)
        self.end_of_turn = self._find_end_of_turn()
        self._stop = re.compile("|".join(map(re.escape, filter(None, [self.end_of_turn, *stops]))))

    def _find_end_of_turn(self) -> str | None:
        """The special token that follows an answer."""
        try:
            text = self.render(Chat([turn("user", "?"), turn("assistant", _MARK)]))
        except RowError:
            return None  # it may still accept the user's rows
        ending = text.partition(_MARK)[2].lstrip()
        found = [token for token in self._tokenizer.get_added_vocab() if ending.startswith(token)]
        return max(found, key=len, default=None)

    def render(self, chat: Chat, generation_prompt: bool = False, **defaults: Any) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                chat.messages,
                tools=chat.tools,
                add_generation_prompt=generation_prompt,
                tokenize=False,
                **defaults | self._variables,
            )
        except TemplateSyntaxError as error:
            raise ConfigError(f"Line {error.lineno} of the chat template is wrong: {error.message}") from None
        except Exception as error:  # a template is a program, and can raise anything
            reason = "the chat template rejects it; change the row, or set `chat_template`"
            raise RowError(reason, str(error)[:200]) from None

    def answer_span(self, chat: Chat, text: str, index: int) -> TextSpan:
        """Where assistant turn `index` lies in `text`, from after the generation prompt to its stop token."""
        start = self._answer_start(chat, text, index)
        message = chat.messages[index]
        written = json.dumps(message, ensure_ascii=False, default=str)
        if self._stop.search(written):
            # The answer quotes a stop token. Blank that out, to find the one that the template adds.
            blanked = json.loads(self._stop.sub(lambda match: "x" * len(match[0]), written))
            text = self.render(_edited(chat, index, blanked))
        if not (stop := self._stop.search(text, start)):
            raise RowError("the chat template ends its answer with no stop token; set `chat_template`")
        return start, stop.end()

    def after_answer(self, text: str, start: int) -> tuple[str, str]:
        """The stop token of the answer that `text[start]` lies in, and all that follows it."""
        if not (stop := self._stop.search(text, start)):
            raise RowError("the chat template ends its answer with no stop token; set `chat_template`")
        return stop[0], text[stop.end() :]

    def _answer_start(self, chat: Chat, text: str, index: int) -> int:
        try:
            prompt = self.render(Chat(chat.messages[:index], chat.tools), generation_prompt=True)
        except RowError:
            prompt = ""
        if prompt and text.startswith(prompt):
            return len(prompt)
        if prompt and (start := self._start_after_previous(chat, text, index)) is not None:
            return start
        # Nothing before this turn renders alone, as when the assistant speaks first.
        message = chat.messages[index]
        marked = self.render(_edited(chat, index, message | {"content": _MARK + message["content"].lstrip()}))
        before, found, _ = marked.partition(_MARK)
        if not found or not text.startswith(before):
            raise RowError("an answer cannot be found in what the chat template renders; set `chat_template`")
        return len(before)

    def _start_after_previous(self, chat: Chat, text: str, index: int) -> int | None:
        """For templates that rewrite history, as Qwen3's drops reasoning: measure from the end instead.

        A mark at the end of the previous message shows what follows it, in the prompt and in the whole.
        """
        previous = chat.messages[index - 1]
        marked = _edited(chat, index - 1, previous | {"content": previous["content"] + _MARK})
        _, found, rest = self.render(marked).rpartition(_MARK)
        if not found or not text.endswith(rest):
            return None
        prompt = self.render(Chat(marked.messages[:index], chat.tools), generation_prompt=True)
        header = prompt.rpartition(_MARK)[2]
        if not rest.startswith(header):
            # The prompt opens a think block that this turn lacks. Half a tag in common is chance.
            header = re.sub(r"<[^<>]*\Z", "", header[: shared_length(header, rest)])
        return len(text) - len(rest) + len(header)


def shared_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    differences = (i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


def _edited(chat: Chat, index: int, message: ChatMessage) -> Chat:
    return Chat([*chat.messages[:index], message, *chat.messages[index + 1 :]], chat.tools)
