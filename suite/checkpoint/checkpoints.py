"""A run's checkpoints. One is written under a hidden name, and appears only when it is whole."""

import os
import re
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from suite.common.errors import ConfigError
from suite.weights.folder import RECORD, Description

FORMAT_VERSION = 1
_TEMPORARY_KEPT = 2


@dataclass(frozen=True)
class Progress:
    step: int
    rows: int  # trained on so far
    score: float | None  # the validation metric that chooses the best
    validation: str  # names the rows that gave the score
    temporary: bool = False  # saved by the clock or for a stop, only to resume from


class Record(msgspec.Struct):
    """The content of hetsuite.json."""

    format_version: int
    progress: Progress
    higher_is_better: bool
    model: Description
    experiment: dict[str, Any]


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    record: Record

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        try:
            fields = msgspec.json.decode((path / RECORD).read_bytes(), type=dict[str, Any])
            if (version := fields.get("format_version")) != FORMAT_VERSION:
                raise ConfigError(
                    f"{path} has format version {version}; this hetsuite reads {FORMAT_VERSION}. Upgrade it."
                )
            return cls(path, msgspec.convert(fields, Record))
        except (OSError, msgspec.MsgspecError) as error:
            raise ConfigError(
                f"{path / RECORD} is damaged ({error}). Move that checkpoint away to go on without it."
            ) from None

    @property
    def progress(self) -> Progress:
        return self.record.progress

    @property
    def merged(self) -> Path:
        return self.path.with_name(f"{self.path.name}-merged")

    def export(self, folder: Path) -> None:
        from suite.checkpoint.export import export

        try:
            export(self.path, self.record.model, begin_draft(folder))
            complete(folder)
        finally:
            shutil.rmtree(draft_of(folder), ignore_errors=True)


class Checkpoints:
    """The complete checkpoints in a run folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def all(self) -> list[Checkpoint]:
        paths = [path.parent for path in self._folder.glob(f"checkpoint-*/{RECORD}")]
        found = [Checkpoint.open(path) for path in paths if re.fullmatch(r"checkpoint-\d+", path.name)]
        return sorted(found, key=lambda checkpoint: checkpoint.progress.step)

    def latest(self) -> Checkpoint | None:
        return next(reversed(self.all()), None)

    def best(self) -> Checkpoint | None:
        def merit(checkpoint: Checkpoint) -> float:
            return (checkpoint.progress.score or 0) * (1 if checkpoint.record.higher_is_better else -1)

        scored = [each for each in self.all() if each.progress.score is not None]
        comparable = (each for each in scored if each.progress.validation == scored[-1].progress.validation)
        return max(comparable, key=merit, default=None)

    def prune(self, keep: int | None) -> None:
        """The best one stays, even beyond the limit. Temporary ones have a limit of their own."""
        best, every = self.best(), self.all()
        surplus = [each for each in every if each.progress.temporary][:-_TEMPORARY_KEPT]
        if keep and (regular := [each for each in every if not each.progress.temporary]):
            others = [checkpoint for checkpoint in regular[:-1] if checkpoint != best]
            always_kept = 1 if best in (None, regular[-1]) else 2  # the last and the best
            room = max(0, keep - always_kept)
            surplus += others[: max(0, len(others) - room)]
        for checkpoint in surplus:
            for path in (checkpoint.merged, checkpoint.path):
                if path.exists():
                    shutil.rmtree(path.rename(draft_of(path)))

    def remove_drafts(self) -> None:
        for stale in self._folder.glob(".checkpoint-*.partial"):
            shutil.rmtree(stale, ignore_errors=True)


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def begin_draft(path: Path) -> Path:
    """An empty folder, which `complete` will give the name `path`."""
    shutil.rmtree(draft_of(path), ignore_errors=True)
    draft_of(path).mkdir(parents=True)
    return draft_of(path)


def complete(path: Path) -> None:
    draft = draft_of(path)
    for file in draft.rglob("*"):
        if file.is_file():
            with file.open("rb") as opened:
                os.fsync(opened.fileno())
    if path.exists() and any(path.iterdir()):  # half-written, or another tool's: either way not ours to delete
        path.rename(path.with_name(f"replaced-{path.name}-{time.strftime('%Y%m%d-%H%M%S')}"))
    draft.rename(path)
