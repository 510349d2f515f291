"""Text files, plain or compressed, read with a limit on a row's size."""

import gzip
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from suite.common.errors import ConfigError
from suite.data.row_notices import RowError, brief

MAX_ROW = 16 * 2**20  # characters
MAX_DEPTH = 64
TOO_LARGE = f"it is larger than the limit of {MAX_ROW:,} characters; split it"
TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep; flatten it"

# A line number, and the value that starts there or the reason why it cannot be read.
Numbered = tuple[int, Any]

_BINARY = (b"PK\x03\x04", b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"PAR1", b"\xd0\xcf\x11\xe0")  # zip, gz, zst, Parquet, xls


def open_text(path: Path) -> TextIO:
    """Invalid bytes become lone surrogates, so that only their row is refused."""
    with _open_bytes(path) as file:
        head = file.read(1024)
    if head.startswith(b"version https://git-lfs"):
        raise ConfigError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if head.startswith(_BINARY):
        raise ConfigError(f"{path} is a binary file, not text. Give it its true ending, or export it as CSV.")
    encoding = json.detect_encoding(head)
    if head.decode(encoding, "ignore").count("\0") > len(head) / 8:
        raise ConfigError(f"{path} is full of zero bytes, so it is not text in a known encoding. Save it as UTF-8.")
    return io.TextIOWrapper(_open_bytes(path), encoding, "surrogateescape")


def _open_bytes(path: Path) -> Any:
    if path.suffix.lower() == ".zst":
        import pyarrow

        return pyarrow.input_stream(path, compression="zstd")
    # pyarrow would read .gz too, but refuses one that is padded with zeros, and takes 0.1 s to import.
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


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
    """Refuse what would break a tokenizer or a template, and a part that could not be read."""
    if isinstance(value, RowError):
        raise value
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError as error:
            near = value[max(error.start - 20, 0) : error.end + 20]
            raise RowError("its text is not valid Unicode; save the file as UTF-8", brief(near)) from None
    elif isinstance(value, dict | list):
        if depth > MAX_DEPTH:
            raise RowError(TOO_DEEP)
        items = [*value.keys(), *value.values()] if isinstance(value, dict) else value
        for item in items:
            check_value(item, depth + 1)
