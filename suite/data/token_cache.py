"""The examples of one source in a memory-mapped Arrow file, whose last batch carries a summary."""

import hashlib
import os
import uuid
from bisect import bisect_right
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec import Struct, convert, field, msgpack, structs

from suite.batch.groups import Branch, Example, Group, Image
from suite.common.errors import ConfigError
from suite.common.scratch import user_cache
from suite.data.image_files import FileState, file_state
from suite.data.row_notices import RowLocation, Tally

# Raise this with any change to the file's layout, or to the tokens or notices that a row gives.
FORMAT = 6
_SCHEMA = pa.schema({"file": pa.int64(), "line": pa.int64(), "record": pa.large_binary(), "paths": pa.binary()})
_STAT_THREADS = 16  # a shared file system answers slowly


class Chunk(Struct):
    """Some consecutive rows, tokenised."""

    rows: int = 0
    records: list[tuple[RowLocation, bytes, bytes]] = []  # each with the paths of its images
    consulted: list[FileState] = []  # the files that were looked at for images
    dropped: Tally = field(default_factory=Tally)
    noted: Tally = field(default_factory=Tally)
    columns: set[str] = set()  # that any of them has
    classes: set[bool] = set()  # whether any label is 0, and whether any is not
    has_images: bool = False


class Summary(Struct):
    available: int | None  # the source's rows, where `#N` had them counted
    starts: list[int]  # the first example of each batch, and then the number of examples
    digest: str = ""  # of the examples, without the places that they came from
    dropped: Tally = field(default_factory=Tally)
    noted: Tally = field(default_factory=Tally)
    columns: set[str] = set()
    classes: set[bool] = set()
    has_images: bool = False


def cache_folder() -> Path:
    return user_cache() / "data"


def to_record(example: Example) -> bytes:
    """Checkpoints hold a digest of these bytes, so any change to them stops stored runs from resuming."""
    branches = [(branch.tokens.tobytes(), branch.scored.tobytes()) for branch in example.group.branches]
    parts = (example.group.prefix.tobytes(), branches, example.labels, example.prompt, example.columns)
    images = [structs.replace(image, path="") for image in example.group.images]  # they count by their content
    return msgpack.encode((*parts, *images), enc_hook=str)


def image_paths(example: Example) -> bytes:
    return msgpack.encode([image.path for image in example.group.images])


def _array(raw: bytes, dtype: Any) -> Any:
    return np.frombuffer(raw, dtype).copy()  # torch warns about read-only arrays


class TokenCache:
    def __init__(self, path: Path, names: list[str]) -> None:
        self._names = names
        self._file = pa.ipc.open_file(pa.memory_map(str(path)))
        last = self._file.get_batch_with_custom_metadata(self._file.num_record_batches - 1)
        self.summary = msgpack.decode(last.custom_metadata["summary"], type=Summary)

    def check_images(self) -> None:
        """Raise a ValueError if an image file has changed, come or gone since the rows were read."""
        with ThreadPoolExecutor(_STAT_THREADS) as threads:
            for number in range(self._file.num_record_batches - 1):
                stored = self._file.get_batch_with_custom_metadata(number).custom_metadata["consulted"]
                states = msgpack.decode(stored, type=list[FileState])
                if states != list(threads.map(file_state, (path for path, _, _ in states))):
                    raise ValueError("the images have changed")

    def __len__(self) -> int:
        return self.summary.starts[-1]

    def __getitem__(self, index: int) -> Example:
        batch = bisect_right(self.summary.starts, index) - 1
        row = index - self.summary.starts[batch]
        file, line, record, paths = (column[row].as_py() for column in self._file.get_batch(batch).columns)
        prefix, sequences, labels, prompt, columns, *images = msgpack.decode(record)
        images = [image | {"path": path} for image, path in zip(images, msgpack.decode(paths), strict=True)]
        branches = [Branch(_array(tokens, np.int32), _array(scored, bool)) for tokens, scored in sequences]
        group = Group(_array(prefix, np.int32), branches, images=convert(images, tuple[Image, ...]))
        return Example(f"{self._names[file]}:{line}", group, labels, prompt, columns)


def write_cache(path: Path, names: list[str], chunks: Iterable[Chunk], available: int | None) -> TokenCache:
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
    summary = Summary(available, starts=[0])
    digest = hashlib.sha256()
    with path.open("wb") as file:
        with pa.ipc.new_file(file, _SCHEMA) as writer:
            for chunk in chunks:
                writer.write_batch(_batch(chunk), custom_metadata={"consulted": msgpack.encode(chunk.consulted)})
                digest.update(b"".join(record for _, record, _ in chunk.records))
                summary.starts.append(summary.starts[-1] + len(chunk.records))
                summary.dropped.merge(chunk.dropped)
                summary.noted.merge(chunk.noted)
                summary.columns |= chunk.columns
                summary.classes |= chunk.classes
                summary.has_images |= chunk.has_images
            summary.digest = digest.hexdigest()
            writer.write_batch(_batch(Chunk()), custom_metadata={"summary": msgpack.encode(summary)})
        file.flush()
        os.fsync(file.fileno())


def _batch(chunk: Chunk) -> pa.RecordBatch:
    rows = [dict(zip(_SCHEMA.names, (*place, record, paths), strict=True)) for place, record, paths in chunk.records]
    return pa.RecordBatch.from_pylist(rows, _SCHEMA)
