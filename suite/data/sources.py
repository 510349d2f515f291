"""From an entry of `dataset` to its files, and from those to numbered rows."""

import glob
import re
import sys
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from suite.common.errors import ConfigError
from suite.config.data import ENDINGS, DataSettings, Spec
from suite.data.columns import KNOWN, canonical
from suite.data.json_files import read_json
from suite.data.lines import Numbered, check_value, open_text, read_plain
from suite.data.row_notices import RowError, RowLocation, brief
from suite.data.tables import read_columnar, read_delimited

SourceRow = tuple[RowLocation, Any]  # the value is a RowError where the row cannot be read

_NOT_DATA = re.compile(r"(readme|licen[cs]e|requirements)\b.*|(state|dataset_(infos?|dict))\.json", re.I)
_SHARD = re.compile(r"[-_]?\d+-of-\d+.*|([-_]?(part|shard|chunk))?[-_]?\d+(?![a-z\d])", re.I)
_SPLITS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev", "eval"),
    "test": ("test", "testing"),
}


@dataclass(frozen=True)
class Source:
    spec: Spec
    files: list[Path]
    names: list[str]  # of the files, for messages
    notices: list[str] = field(default_factory=list)

    def rows(self, settings: DataSettings) -> Iterator[SourceRow]:
        for index, (path, name) in enumerate(zip(self.files, self.names, strict=True)):
            for line, value in read_file(path, name, settings):
                yield (index, line), value

    def count(self, settings: DataSettings) -> int:
        return sum(not isinstance(value, RowError) for _, value in self.rows(settings))


def ending(path: Path) -> str:
    return Path(re.sub(r"\.(gz|zst)$", "", path.name.lower())).suffix


def read_file(path: Path, name: str, settings: DataSettings) -> Iterator[Numbered]:
    try:
        for line, value in _values(path, name, settings):
            if isinstance(value, dict) and all(item is None or item == "" for item in value.values()):
                continue  # an empty row, like a blank line
            try:
                check_value(value)
            except RowError as error:
                value = error
            yield line, value
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise ConfigError(f"{name} cannot be read: {error}. Check that it is whole and readable.") from None


def _values(path: Path, name: str, settings: DataSettings) -> Iterator[Numbered]:
    if ending(path) in (".parquet", ".arrow"):
        yield from read_columnar(path)
    elif ending(path) in (".csv", ".tsv"):
        with open_text(path) as file:
            yield from read_delimited(file, name, KNOWN | {canonical(old) for old in settings.columns})
    elif ending(path) == ".txt":
        with open_text(path) as file:
            yield from read_plain(file)
    else:
        yield from read_json(path, name)


def needs_hub_library(spec: Spec) -> bool:
    """True for a hub name, and for a folder whose data card assigns its files to subsets and splits."""
    if not spec.is_local:
        return True
    card = Path(spec.name, "README.md")
    try:
        declared = card.is_file() and re.match(rb"---\s.*?^configs:", card.read_bytes(), re.S | re.M)
        return Path(spec.name).is_dir() and bool(_subset_and_split(spec)[0] or declared)
    except OSError as error:
        raise ConfigError(f"{spec.name} cannot be read: {error.strerror}.") from None


def _subset_and_split(spec: Spec) -> tuple[str | None, str | None]:
    subset, _, split = (spec.subset or "").partition(":")
    return subset or None, split or None


def find_source(spec: Spec, validation: bool) -> Source:
    """With several splits to choose from, `validation` says which one is wanted."""
    wanted = ("validation", "test", "train") if validation else ("train",)
    if needs_hub_library(spec):
        return _hub_source(spec, wanted)
    path = Path(spec.name)
    notices: list[str] = []
    if path.is_dir():
        files, notices = _folder_files(path, wanted, _subset_and_split(spec)[1])
    elif path.exists():
        files = [path]
    else:
        files = sorted(filter(Path.is_file, map(Path, glob.glob(spec.name, recursive=True))))  # noqa: PTH207
    if not files:
        raise ConfigError(
            f"{spec.name} does not exist. Relative paths start from {Path.cwd()}; a hub data set is written org/name."
        )
    if spec.subset and not path.is_dir():
        raise ConfigError(f"{spec.name} has no subsets. Remove `:{spec.subset}`.")
    for file in files:
        if ending(file) not in ENDINGS or not file.is_file():
            raise ConfigError(f"{file} is not a data file. Save it as one of {', '.join(ENDINGS)}.")
    return Source(spec, files, [str(file) for file in files], notices)


def _folder_files(folder: Path, wanted: tuple[str, ...], named: str | None) -> tuple[list[Path], list[str]]:
    found = [
        path
        for path in sorted(folder.rglob("*"))
        if not any(part.startswith((".", "__MACOSX")) for part in path.relative_to(folder).parts)
        and not _NOT_DATA.fullmatch(path.name)
        and not path.is_dir()
    ]
    files = [path for path in found if ending(path) in ENDINGS]
    # zstd leaves the original beside its copy, so .zst files are read only where there are no others.
    files = [path for path in files if path.suffix.lower() != ".zst"] or files
    if not files:
        raise ConfigError(f"{folder} holds no data file. Their endings are {', '.join(ENDINGS)}.")
    files = _files_of_split(folder, files, wanted, named)
    left_out = [str(path.relative_to(folder)) for path in sorted(set(found) - set(files))]
    notice = f"{folder}: files of another split or type are not read: {brief(left_out)}"
    return files, [notice] if left_out else []


def _files_of_split(folder: Path, files: list[Path], wanted: tuple[str, ...], named: str | None) -> list[Path]:
    names = {path: _split_name(path.relative_to(folder)) for path in files}
    if named:
        if named not in names.values():
            raise ConfigError(f"{folder} has no split {named}, only {sorted(filter(None, set(names.values())))}.")
        return [path for path in files if names[path] == named]
    # Files named for no split are training data.
    splits = {path: _split_of(path.relative_to(folder)) or "train" for path in files}
    if len(set(splits.values())) > 1:
        chosen = next((split for split in wanted if split in splits.values()), None)
        if chosen is None:
            raise ConfigError(f"{folder} holds only validation and test files. Name the file to train on.")
        files = [path for path in files if splits[path] == chosen]
    if len(rivals := sorted({name for path in files if (name := names[path])})) > 1:
        raise ConfigError(
            f"{folder} holds several splits that would do: {', '.join(rivals)}. Choose one, as in "
            f"{folder}::{rivals[0]}. To join them, list each, or give a pattern such as {folder}/**/*{files[0].suffix}."
        )
    return files


def _split_name(path: Path) -> str | None:
    """The path as far as it names a split, without the number of a shard: train_chat for train_chat-00001.jsonl."""
    for depth, part in enumerate(path.parts, 1):
        if _split_of(Path(part)):
            return "_".join([*path.parts[: depth - 1], _SHARD.sub("", part.partition(".")[0]) or part])
    return None


def _split_of(path: Path) -> str | None:
    words = set(re.split(r"[^a-z]+", str(path).lower()))
    return next((split for split, names in _SPLITS.items() if words.intersection(names)), None)


def _hub_source(spec: Spec, wanted: tuple[str, ...]) -> Source:
    """`datasets` downloads the data and keeps it as Arrow files, which are then read like any others."""
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    if not sys.stderr.isatty():
        datasets.disable_progress_bars()
    name = str(spec._replace(sample=None))
    subset, named = _subset_and_split(spec)
    try:
        splits = datasets.load_dataset(spec.name, subset)
    except Exception as error:  # its loaders raise many unrelated types
        raise ConfigError(
            f"The data set {name} cannot be loaded: {error.__cause__ or error}\n"
            f"Check its name and subset. If it is a path: relative paths start from {Path.cwd()}."
        ) from None
    matches = [split for want in wanted for split in splits if _split_of(Path(split)) == want]
    example = f"{spec.name}:{subset or ''}:SPLIT"
    if named:
        matches = [split for split in splits if split == named]
    if not matches and (named or len(splits) > 1):
        raise ConfigError(f"{name} has no {named or wanted[0]} split, only {list(splits)}. Choose one with {example}.")
    split = (matches or list(splits))[0]
    files = [Path(entry["filename"]) for entry in splits[split].cache_files]
    names = [f"{name}[{split}{f', part {i + 1}' if len(files) > 1 else ''}]" for i in range(len(files))]
    notice = f"{name}: reading the split {split} of {', '.join(splits)}; {example} chooses another"
    return Source(spec, files, names, [notice] if len(splits) > 1 and not named else [])
