"""The model's chat template, and what rendering stand-ins shows about it."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from suite.common.errors import ConfigError
from suite.data.dialect import Dialect
from suite.data.image_text import as_parts, expand
from suite.data.row_notices import RowError
from suite.data.rows import Chat
from suite.data.turn_marks import TurnMarks, any_of

_COMMON_MARKUP = r"<\|(?!image|vision|video)\w+\|>|\[/?INST\]|<(?:start|end)_of_turn>"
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
        self.dialect = Dialect.find(self._probe, self.source)
        self.marks = TurnMarks(
            lambda messages, generation_prompt: self._probe(self.dialect, Chat(messages), generation_prompt),
            self.dialect,
            added=list(tokenizer.get_added_vocab()),
            stops=stops,
        )
        own = any_of(token for token in self.marks.tokens if "think" not in token.lower())
        self._markup = re.compile(f"{own.pattern}|{_COMMON_MARKUP}")

    def is_rendered(self, text: str) -> bool:
        """Whether a chat template has been applied to this text already."""
        return bool(self._markup.match(text.lstrip())) or len(self._markup.findall(text)) > 1

    def render(self, chat: Chat, generation_prompt: bool = False, **defaults: Any) -> str:
        return expand(self._apply(self.dialect, chat, generation_prompt, **defaults), chat.messages)

    def _probe(self, dialect: Dialect, chat: Chat, generation_prompt: bool = False) -> str:
        try:
            return self._apply(dialect, chat, generation_prompt)
        except RowError:
            return ""  # it may still accept the user's rows

    def _apply(self, dialect: Dialect, chat: Chat, generation_prompt: bool, **defaults: Any) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                [dialect.as_given(as_parts(message)) for message in chat.messages],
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


def shared_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    differences = (i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))
