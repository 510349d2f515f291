"""Tokenises one source into the cache, unless it is there already."""

import hashlib
import json
import sys
from collections.abc import Generator, Iterator
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path
from typing import NamedTuple

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from suite.common.errors import ConfigError
from suite.config.settings import Mark
from suite.data import token_cache
from suite.data.check import refuse_dropped, refuse_empty
from suite.data.examples import ExampleMaker
from suite.data.image_files import ImageFinder
from suite.data.process_map import ordered_map
from suite.data.row_notices import RowError
from suite.data.selection import choose
from suite.data.sources import Source, SourceRow, ending
from suite.data.token_cache import Chunk, TokenCache

_CHUNK_CHARACTERS = 2**17


class Digests(NamedTuple):
    """Of a source's examples."""

    now: str
    released: str  # as the first release read the same rows with the same settings, if its cache is still there


def tokenise(source: Source, maker: ExampleMaker, seed: int | None) -> tuple[TokenCache, Digests]:
    key = _key(source, maker, seed)
    path = token_cache.cache_folder() / f"{key}.v{token_cache.FORMAT}"
    try:
        cache = TokenCache(path, source.names)
        cache.check_images()
    except (OSError, ValueError):  # it is missing, was cut short, or is stale
        counted = source.spec.sample or sys.stderr.isatty()
        available = source.count(maker.settings) if counted else None
        with closing(_tokenised(source, maker, available, seed)) as chunks:
            cache = token_cache.write_cache(path, source.names, chunks, available)
    if maker.settings.strict and cache.summary.dropped.total:
        raise refuse_dropped(cache.summary.dropped, source)
    if not len(cache):
        raise refuse_empty(cache.summary.dropped, source)
    # Llama 3.2's template writes today's date, which must not make tomorrow's resume another experiment.
    dated = maker.tokenizer.template and "strftime_now" in maker.tokenizer.template.source
    if dated:
        return cache, Digests(key, key)
    return cache, Digests(cache.summary.digest, _released_digest(path) or cache.summary.digest)


def _released_digest(path: Path) -> str | None:
    try:
        return TokenCache(path.with_suffix(".v4"), []).summary.digest
    except (OSError, ValueError):
        return None


def _key(source: Source, maker: ExampleMaker, seed: int | None) -> str:
    files = []
    for path, name in zip(source.files, source.names, strict=True):
        try:
            with path.open("rb") as file:
                files.append((ending(path), hashlib.file_digest(file, "sha256").hexdigest()))
        except OSError as error:
            raise ConfigError(f"{name} cannot be read: {error.strerror}.") from None
    settings = maker.settings.model_dump(exclude=maker.settings.keys_marked(Mark.NOT_IN_CACHE_KEY))
    sample = source.spec.sample and (source.spec.sample, seed)
    raw = maker.settings.chat_template == "none"
    parts: list[object] = [files, sample, settings, raw]
    parts += [maker.kind, maker.loss, maker.max_length, maker.tokenizer.fingerprint]
    tools = [] if maker.tools is None else [maker.tools]
    parts += ["teacher"] * maker.keeps_teacher
    if not isinstance(maker.images, str):
        reading = maker.settings.model_dump(include={"max_pixels", "image_pixel_limit", "fetch_images"})
        parts += [maker.images.fingerprint, reading, _folders(source), Path.cwd()]
    return hashlib.sha256(json.dumps([*parts, *tools], default=str).encode()).hexdigest()[:40]


def _tokenised(
    source: Source, maker: ExampleMaker, available: int | None, seed: int | None
) -> Generator[Chunk, None, None]:
    rows, total = source.rows(maker.settings), available
    if available and source.spec.sample and source.spec.sample < available:
        rows, total = _sampled(rows, source.spec.sample, available, seed), source.spec.sample
    chunks = ordered_map(
        partial(_tokenise_rows, maker, _folders(source)), _batched(rows), maker.settings.dataset_num_proc
    )
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    progress = Progress(*columns, console=Console(stderr=True), transient=True)
    task = progress.add_task("Tokenising", total=total)
    with closing(chunks), progress if sys.stderr.isatty() else nullcontext():
        for chunk in chunks:
            if maker.settings.strict and chunk.dropped.total:
                raise refuse_dropped(chunk.dropped, source)
            progress.advance(task, chunk.rows)
            yield chunk


def _sampled(rows: Iterator[SourceRow], count: int, available: int, seed: int | None) -> Iterator[SourceRow]:
    """Unreadable rows pass, to be reported."""
    chosen = iter(choose(count, available, seed))
    return (row for row in rows if isinstance(row[1], RowError) or next(chosen, False))


def _batched(rows: Iterator[SourceRow]) -> Iterator[list[SourceRow]]:
    batch, size = [], 0
    for row in rows:
        batch.append(row)
        size += len(repr(row))
        if size >= _CHUNK_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _folders(source: Source) -> list[Path]:
    return [path.parent for path in source.files]


def _tokenise_rows(maker: ExampleMaker, folders: list[Path], rows: list[SourceRow]) -> Chunk:
    chunk = Chunk(len(rows))
    for place, value in rows:
        try:
            examples, notes = maker(value, ImageFinder(maker.settings, folders[place[0]], chunk.consulted))
        except RowError as error:
            chunk.dropped.add(error.reason, place, error.detail)
            continue
        chunk.records += [
            (place, token_cache.to_record(example), token_cache.image_paths(example)) for example in examples
        ]
        chunk.columns.update(name for example in examples for name in example.columns)
        chunk.classes.update(bool(label) for example in examples for label in example.labels)
        chunk.has_images |= any(example.group.images for example in examples)
        for note in dict.fromkeys(notes):
            chunk.noted.add(note, place)
    return chunk
