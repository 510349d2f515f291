"""JSON Lines, JSON arrays and SQuAD files, told apart by content and read one row at a time.

`json` parses every value; this file only finds where the rows start. No library does that for these files: ijson gives
no line numbers and refuses trailing commas, NaN and tabs in strings, and json5 holds the whole file in memory.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

from suite.common.errors import ConfigError
from suite.data.lines import MAX_ROW, TOO_DEEP, TOO_LARGE, Numbered, numbered_lines, open_text
from suite.data.row_notices import RowError, brief

_BLOCK = 2**16
_LONGEST_LITERAL = 16  # such as -Infinity, or an escaped surrogate pair
# Between rows, comment lines and Markdown fences count as white space.
_SPACE = re.compile(r"(?:\s+|(?://|#|```)[^\n]*\n|```\Z)*+")
_STRING_OR_LAST_COMMA = re.compile(r'("(?:[^"\\]|\\.)*+"?)|,(?=\s*[]}])', re.S)
_SIMPLE_MEMBER = r'\s*"[^"]*"\s*:\s*(?:"[^"]*"|[\w.+-]+)\s*'
# An object whose only purpose is to hold the array of rows.
_WRAPPER = re.compile(
    rf'\s*\{{(?:{_SIMPLE_MEMBER},)*\s*"(?:data|rows|records|items|examples|instances|train)"\s*:\s*(?=\[\s*\{{)'
)
_CHAT = re.compile(r'\[\s*\{\s*"role"\s*:\s*"(?:system|user)"\s*,\s*"content"')  # one row, not an array of rows
_WRAPPER_END = re.compile(rf"(?:\s*,{_SIMPLE_MEMBER})*\s*\}}\s*")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any] | RowError:
    """Raising here would lose the position of the row's end, and with it the rest of an array."""
    members = dict(pairs)
    for key, value in pairs:
        if members[key] is not value and members[key] != value:
            return RowError("it has a key twice, with different values; keep one", brief(key))
    return members


_DECODER = json.JSONDecoder(object_pairs_hook=_object, strict=False)


def read_json(path: Path, name: str) -> Iterator[Numbered]:
    with open_text(path) as file:
        head = file.read(_BLOCK)
    with open_text(path) as file:  # again, since a compressed stream cannot go back
        for line, value in _read_lines(file) if _is_json_lines(head) else _Stream(file, name).values():
            for row in _squad_rows(value["paragraphs"]) if _is_squad(value) else [value]:
                yield line, row


def _after_space(text: str, at: int = 0) -> int:
    return _SPACE.match(text, at).end()  # type: ignore[union-attr]


def _without_last_commas(text: str) -> str:
    return _STRING_OR_LAST_COMMA.sub(r"\1", text)


def _is_json_lines(head: str) -> bool:
    first, _, rest = head[_after_space(head) :].partition("\n")
    first, rest = first.strip(), rest.lstrip()
    if first.startswith("["):
        return bool(_CHAT.match(first)) or (first.endswith("]") and rest.startswith(("[", "{")))
    if first.startswith("{") and not first.endswith("}") and rest.startswith('"'):
        return False  # an object spread over several lines
    return not _WRAPPER.match(head) or (first.endswith("}") and bool(rest))


def _read_lines(file: TextIO) -> Iterator[Numbered]:
    for number, line in numbered_lines(file):
        if isinstance(line, RowError):
            yield number, line
            continue
        text = line.strip().removesuffix("\x1a").removesuffix(",")  # \x1a ends a DOS file
        if not _SPACE.fullmatch(text + "\n"):
            yield number, _decode(text)


def _decode(text: str) -> Any:
    try:
        with suppress(ValueError):
            return _DECODER.decode(text)
        return _DECODER.decode(_without_last_commas(text))
    except RecursionError:
        return RowError(TOO_DEEP)
    except ValueError as error:
        return RowError("it is not valid JSON; write one object per line", _explain(error))


def _explain(error: ValueError) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return str(error)[:80]
    return f"{error.msg} near {brief(error.doc[max(error.pos - 20, 0) : error.pos + 20])}"


class _Stream:
    """Values that may span lines. Nothing after a syntax error can be trusted, so that is fatal."""

    def __init__(self, file: TextIO, name: str) -> None:
        self._file, self._name = file, name
        self._text = file.read(_BLOCK)
        self._at = 0  # in the text
        self._line = 1  # of that place in the file

    def values(self) -> Iterator[Numbered]:
        if wrapper := _WRAPPER.match(self._text):
            self._advance(wrapper.end())
            yield from self._array()
            self._refill()
            if not _WRAPPER_END.fullmatch(self._text):
                raise self._error("more follows the array of rows; put each array in a file of its own")
            return
        while start := self._peek():
            if start == "[":
                yield from self._array()
            else:
                yield self._line, self._value()

    def _array(self) -> Iterator[Numbered]:
        self._advance(self._at + 1)
        while (start := self._peek()) != "]":
            if not start:
                raise self._error("the file ends before the array's closing ]; it may have been cut short")
            yield self._line, self._value()
            if self._peek() == ",":
                self._advance(self._at + 1)
        self._advance(self._at + 1)

    def _value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except RecursionError:
                raise self._error(TOO_DEEP) from None
            except ValueError as error:
                self._recover(error)
            else:
                if end - self._at > MAX_ROW:
                    value = RowError(TOO_LARGE)
                self._advance(end)
                return value

    def _recover(self, error: ValueError) -> None:
        """Read on if the block ended inside the value, or take out trailing commas; else give up."""
        position = getattr(error, "pos", self._at)
        line = self._line + self._text.count("\n", self._at, position)
        if len(self._text) - position < _LONGEST_LITERAL or str(error).startswith("Unterminated"):
            if len(self._text) - self._at > MAX_ROW:
                raise self._error(TOO_LARGE) from None
            if self._refill():
                return
        rest = self._text[self._at :]
        self._text, self._at = _without_last_commas(rest), 0
        if self._text == rest:
            self._line = line
            raise self._error(f"not valid JSON: {_explain(error)}; correct it") from None

    def _peek(self) -> str:
        while True:
            self._advance(_after_space(self._text, self._at))
            if self._at < len(self._text) or not self._refill():
                return self._text[self._at : self._at + 1]

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _refill(self) -> bool:
        """Doubling keeps the time to read a large row linear."""
        more = self._file.read(max(_BLOCK, len(self._text) - self._at))
        self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _error(self, problem: str) -> ConfigError:
        return ConfigError(f"{self._name}:{self._line}: {problem}.")


def _is_squad(article: Any) -> bool:
    paragraphs = article.get("paragraphs") if isinstance(article, dict) else None
    if not isinstance(paragraphs, list) or not paragraphs:
        return False
    return all(
        isinstance(each, dict) and "context" in each and isinstance(each.get("qas"), list) for each in paragraphs
    )


def _squad_rows(paragraphs: list[dict[str, Any]]) -> Iterator[Any]:
    """A row per question. The article's other paragraphs are its hard negatives."""
    for paragraph in paragraphs:
        others = [other["context"] for other in paragraphs if other is not paragraph]
        for entry in paragraph["qas"]:
            match entry:
                case {"question": question, "answers": [{"text": answer}, *_]}:
                    context = paragraph["context"]
                    yield {"question": question, "context": context, "answer": answer, "negative": others}
                case _:
                    yield RowError("its paragraph does not answer the question", brief(entry))
