"""The examples of one source in one memory-mapped file: records, their offsets, and a summary."""

import hashlib
import mmap
import os
import uuid
from array import array
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import DecodeError, Struct, field, msgpack

from suite.batch.groups import Branch, Example, Group
from suite.common.errors import ConfigError
from suite.data.row_notices import RowLocation, Tally

# Raise this with any change to the file's layout, or to the tokens or notices that a row gives.
FORMAT = 3


class Chunk(Struct):
    """Some consecutive rows, tokenised."""

    rows: int = 0
    records: list[tuple[RowLocation, bytes]] = []
    dropped: Tally = field(default_factory=Tally)
    noted: Tally = field(default_factory=Tally)
    columns: set[str] = set()  # that any of them has
    classes: set[bool] = set()  # whether any label is 0, and whether any is not


class Summary(Struct):
    examples: int
    available: int | None  # the source's rows, where `#N` had them counted
    digest: str  # of the examples, without the places that they came from
    dropped: Tally
    noted: Tally
    columns: set[str]
    classes: set[bool]


def cache_folder() -> Path:
    if folder := os.environ.get("HETSUITE_CACHE"):
        return Path(folder).expanduser() / "data"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hetsuite" / "data"


def to_record(example: Example) -> bytes:
    branches = [(branch.tokens.tobytes(), branch.scored.tobytes()) for branch in example.group.branches]
    parts = (example.group.prefix.tobytes(), branches, example.labels, example.prompt, example.columns)
    return msgpack.encode(parts, enc_hook=str)


def _array(raw: bytes, dtype: Any) -> Any:
    return np.frombuffer(raw, dtype).copy()  # torch warns about read-only arrays


class TokenCache:
    def __init__(self, path: Path, names: list[str]) -> None:
        self._names = names
        with path.open("rb") as file:
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        start = int.from_bytes(self._map[-8:], "little")
        self.summary = msgpack.decode(self._map[start:-8], type=Summary)
        count = self.summary.examples + 1
        self._offsets = np.frombuffer(self._map, np.int64, count, start - 8 * count)

    def __len__(self) -> int:
        return self.summary.examples

    def __getitem__(self, index: int) -> Example:
        start, end = self._offsets[index : index + 2]
        file, line = array("q", self._map[start : start + 16])
        prefix, sequences, labels, prompt, columns = msgpack.decode(self._map[start + 16 : end])
        branches = [Branch(_array(tokens, np.int32), _array(scored, bool)) for tokens, scored in sequences]
        group = Group(_array(prefix, np.int32), branches)
        return Example(f"{self._names[file]}:{line}", group, labels, prompt, columns)


def open_store(path: Path, names: list[str]) -> TokenCache | None:
    """None for a file that is missing or was cut short, which is then written anew."""
    try:
        return TokenCache(path, names)
    except (OSError, ValueError, DecodeError):
        return None


def write_store(path: Path, names: list[str], chunks: Iterable[Chunk], available: int | None) -> TokenCache:
    """Writers that race each write a whole file of their own, so no lock is needed."""
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            _write(partial, chunks, available)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        return TokenCache(path, names)
    except OSError as error:
        problem = f"The cache of tokens in {path.parent} cannot be written: {error.strerror}"
        raise ConfigError(f"{problem}. Set HETSUITE_CACHE to a folder that can be.") from None


def _write(path: Path, chunks: Iterable[Chunk], available: int | None) -> None:
    offsets, digest, dropped, noted = array("q", [0]), hashlib.sha256(), Tally(), Tally()
    columns, classes = set[str](), set[bool]()
    with path.open("wb") as file:
        for chunk in chunks:
            dropped.merge(chunk.dropped)
            noted.merge(chunk.noted)
            columns, classes = columns | chunk.columns, classes | chunk.classes
            for place, record in chunk.records:
                offsets.append(offsets[-1] + file.write(array("q", place)) + file.write(record))
                digest.update(record)
        start = offsets[-1] + file.write(offsets)
        file.write(
            msgpack.encode(Summary(len(offsets) - 1, available, digest.hexdigest(), dropped, noted, columns, classes))
        )
        file.write(start.to_bytes(8, "little"))
        file.flush()
        os.fsync(file.fileno())
