"""A run's checkpoints. One is written under a hidden name, and appears only when it is whole."""

import contextlib
import os
import re
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from suite.config.config import Config
from suite.errors import ConfigError
from suite.models.adapters import choose_adapters
from suite.models.families import read_architecture
from suite.runtime.messages import Save
from suite.weights.folder import CRITIC, OPTIMIZER, RECORD, Description, describe_adapter, describe_model

if TYPE_CHECKING:
    from suite.recipes.run import Run

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Progress:
    step: int
    rows: int  # trained on so far
    score: float | None  # the validation metric that chooses the best
    validation: str  # names the rows that gave the score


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
        from suite.weights.export import export

        with _atomically(folder) as draft:
            export(self.path, self.record.model, draft)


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

    def prune(self, keep: int) -> None:
        """The best one stays, even beyond the limit."""
        best = self.best()
        others = [checkpoint for checkpoint in self.all()[:-1] if checkpoint != best]
        room = max(0, keep - 1 - (best is not None and best != self.latest()))
        for checkpoint in others[: max(0, len(others) - room)]:
            for path in (checkpoint.path, checkpoint.merged):
                if path.exists():
                    shutil.rmtree(path.rename(_draft(path)))


@dataclass(frozen=True)
class Saver:
    config: Config
    source: Path  # the model that the run started from
    description: Description
    experiment: dict[str, Any]

    def save(self, progress: Progress, run: "Run") -> Path:
        config, folder = self.config, self.config.run.output_dir
        path, workers = folder / f"checkpoint-{progress.step}", run.policy.workers
        record = Record(FORMAT_VERSION, progress, config.higher_is_better, self.description, self.experiment)
        for stale in folder.glob(".checkpoint-*.partial"):
            shutil.rmtree(stale)
        with _atomically(path) as draft:
            command = Save(str(draft), optimizer=not config.run.no_save_optim)
            for learner in (draft, draft / CRITIC) if "critic" in config.models else (draft,):
                (learner / OPTIMIZER if command.optimizer else learner).mkdir(parents=True, exist_ok=True)
            sent = [workers.send(worker, command) for worker in workers.of("train")]
            run.tokenizer.save(
                draft, chat_template=self.description.head != "embedding", pad_token_id=self.description.pad_token
            )
            if adapters := choose_adapters(config.lora, read_architecture(self.source)):
                describe_adapter(draft, config.model.model, adapters, self.description.head)
            else:
                describe_model(draft, self.source, self.description)
            workers.wait(sent, "save", config.runtime.save_timeout, "save_timeout")
            (draft / RECORD).write_bytes(msgspec.json.format(msgspec.json.encode(record)))
        if adapters and config.lora.merge_lora:
            Checkpoint(path, record).export(Checkpoint(path, record).merged)
        if config.run.save_total_limit:
            Checkpoints(folder).prune(config.run.save_total_limit)
        return path


def _draft(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


@contextlib.contextmanager
def _atomically(path: Path) -> Iterator[Path]:
    """Yield an empty folder, and give it the name `path` once its files are on disk."""
    draft = _draft(path)
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        for file in draft.rglob("*"):
            if file.is_file():
                with file.open("rb") as opened:
                    os.fsync(opened.fileno())
    except BaseException:
        shutil.rmtree(draft, ignore_errors=True)
        raise
    if path.exists() and any(path.iterdir()):  # half-written, or another tool's: either way not ours to delete
        path.rename(path.with_name(f"replaced-{path.name}-{time.strftime('%Y%m%d-%H%M%S')}"))
    draft.rename(path)
