"""Text files in any of the encodings that editors write, read with a limit on a row's size."""

import codecs
import gzip
import io
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, TextIO

from suite.common.errors import ConfigError
from suite.data.row_notices import RowError, brief

MAX_ROW = 16 * 2**20  # characters
MAX_DEPTH = 64
TOO_LARGE = f"it is larger than the limit of {MAX_ROW:,} characters; split it"
TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep; flatten it"

# A line number, and the value that starts there or the reason why it cannot be read.
Numbered = tuple[int, Any]

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16, whose mark it starts with
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def open_text(path: Path) -> TextIO:
    """Bytes that are not UTF-8 become lone surrogates, so that only their row is refused."""
    raw: IO[bytes] = gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")  # type: ignore[assignment]  # noqa: SIM115
    try:
        encoding = _encoding(raw.read(1024), path)
        raw.seek(0)
    except BaseException:
        raw.close()
        raise
    return io.TextIOWrapper(raw, encoding, "surrogateescape" if encoding == "utf-8-sig" else "strict")


def _encoding(head: bytes, path: Path) -> str:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    if head.startswith(b"version https://git-lfs"):
        raise ConfigError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if head.startswith((b"PK\x03\x04", b"\x1f\x8b", b"PAR1", b"\xd0\xcf\x11\xe0")):
        raise ConfigError(f"{path} is a binary file, not text. Give it its true ending, or export it as CSV.")
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 8:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8-sig"


def numbered_lines(file: TextIO) -> Iterator[tuple[int, str | RowError]]:
    number = 0
    while line := file.readline(MAX_ROW + 1):
        number += 1
        if len(line) <= MAX_ROW or line.endswith("\n"):
            # Files joined with `cat` have a byte-order mark at the start of each part.
            yield number, line.removeprefix("\ufeff")
            continue
        yield number, RowError(TOO_LARGE)
        while line and not line.endswith("\n"):
            line = file.readline(MAX_ROW)


def read_plain(file: TextIO) -> Iterator[Numbered]:
    for number, line in numbered_lines(file):
        if isinstance(line, RowError):
            yield number, line
        elif line.strip():
            yield number, {"text": line.removesuffix("\n")}


def check_value(value: Any, depth: int = 1) -> None:
    """Refuse what would break a tokenizer or a template."""
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError as error:
            near = value[max(error.start - 20, 0) : error.end + 20]
            raise RowError("its text is not valid Unicode; save the file as UTF-8", brief(near)) from None
    elif isinstance(value, dict | list):
        if depth > MAX_DEPTH:
            raise RowError(TOO_DEEP)
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            check_value(item, depth + 1)
