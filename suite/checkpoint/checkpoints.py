"""A run's checkpoints. One is written under a hidden name, and appears only when it is whole."""

import itertools
import os
import re
import shutil
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec

from suite.checkpoint.damage import Damaged, check_contents, check_sizes
from suite.checkpoint.divergence import last_healthy_step
from suite.common.checksums import Checksum
from suite.common.errors import ConfigError
from suite.common.json_log import JsonlLog
from suite.models.identity import ModelIdentity
from suite.weights.folder import CRITIC, ONLY_TO_RESUME, OPTIMIZER, RECORD, Description

FORMAT_VERSION = 1
_TEMPORARY_KEPT = 2
Owed = Literal["validation", "validation and save"]  # the second at a step of a regular save


@dataclass(frozen=True)
class Progress:
    step: int
    rows: int  # trained on so far
    score: float | None  # the validation metric that chooses the best
    validation: str  # names the rows that gave the score
    temporary: bool = False  # saved by the clock or for a stop, only to resume from
    owed: Owed | None = None  # saved after a failure in this step's validation, which a resumed run then repeats
    overtaken: tuple[int, ...] = ()  # the places in the order of rows that are still to train, though later ones have


class Origin(NamedTuple):
    """What a run is made of. A resumed run compares itself with this."""

    experiment: dict[str, Any]
    models: dict[str, ModelIdentity]  # by their part in the run
    commits: dict[str, str]  # of the models from the hub
    code: dict[str, str]  # a digest of each of the user's files
    noted: dict[str, Any]  # the keys that may change, with a notice


class Record(msgspec.Struct):
    """The content of hetsuite.json. The first release wrote none of the fields that have a default."""

    format_version: int
    progress: Progress
    higher_is_better: bool
    model: Description
    experiment: dict[str, Any]
    models: dict[str, ModelIdentity] = {}
    commits: dict[str, str] = {}
    code: dict[str, str] = {}
    noted: dict[str, Any] = {}
    metric: str = ""  # the name of the score
    files: dict[str, Checksum] = {}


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
        except (msgspec.MsgspecError, UnicodeError) as error:
            raise Damaged(path, RECORD, f"is damaged ({error})") from None
        except OSError as error:
            raise ConfigError(f"cannot read {path / RECORD} ({error.strerror}). Check its permissions.") from None

    @property
    def progress(self) -> Progress:
        return self.record.progress

    @property
    def merged(self) -> Path:
        return merged_of(self.path)

    def check_present(self) -> None:
        check_sizes(self.path, self.record.files)
        saved_optimizer = (self.path / OPTIMIZER).exists()  # all that tells of a checkpoint without checksums
        if saved_optimizer and (self.path / CRITIC).exists() and not (self.path / CRITIC / OPTIMIZER).exists():
            raise Damaged(self.path, f"{CRITIC}/{OPTIMIZER}", "is missing")

    def export(self, folder: Path, base: Path | None = None, cancelled: threading.Event | None = None) -> None:
        """`base` is the model that adapters are merged into, in place of the one that they name."""
        from suite.checkpoint.export import export

        files = self.record.files
        check_contents(self.path, {name: files[name] for name in files if Path(name).parts[0] not in ONLY_TO_RESUME})
        try:
            export(self.path, self.record.model, begin_draft(folder), base, self.record.models.get("policy"), cancelled)
            complete(folder)
        finally:
            shutil.rmtree(draft_of(folder), ignore_errors=True)


class Checkpoints:
    """The complete checkpoints in a run folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._metrics = JsonlLog(folder / "logging.jsonl")

    def all(self) -> list[Checkpoint]:
        return list(map(Checkpoint.open, self._paths()))

    def _paths(self) -> list[Path]:
        paths = [path.parent for path in self._folder.glob(f"checkpoint-*/{RECORD}")]
        steps = {path: int(match[1]) for path in paths if (match := re.fullmatch(r"checkpoint-(\d+)", path.name))}
        return sorted(steps, key=steps.__getitem__)

    def survey(self, known: Sequence[Damaged] = ()) -> tuple[list[Checkpoint], list[Damaged]]:
        """Those that a run can keep, of which the last has all its files at their full size; and the others."""
        findings = {damage.checkpoint: damage for damage in known}
        kept: list[Checkpoint] = []
        for path in reversed(self._paths()):
            try:
                if path not in findings:
                    checkpoint = Checkpoint.open(path)
                    if not kept:
                        checkpoint.check_present()
                    kept.append(checkpoint)
            except Damaged as damage:
                findings[path] = damage
        return kept[::-1], list(findings.values())

    def latest(self) -> Checkpoint | None:
        return next(reversed(self.all()), None)

    def best(self) -> Checkpoint | None:
        def merit(checkpoint: Checkpoint) -> float:
            return (checkpoint.progress.score or 0) * (1 if checkpoint.record.higher_is_better else -1)

        scored = [each for each in self.all() if each.progress.score is not None]
        comparable = (each for each in scored if each.progress.validation == scored[-1].progress.validation)
        return max(comparable, key=merit, default=None)

    def unsaved_best(self) -> str | None:
        """A warning, if the best validation was at a step that has no checkpoint."""
        if not (best := self.best()) or best.progress.score is None:
            return None
        name, sign = f"eval_{best.record.metric}", 1 if best.record.higher_is_better else -1
        other_rows = [each for each in self.all() if each.progress.validation != best.progress.validation]
        since = max((each.progress.step for each in other_rows), default=0)
        scores = {row["step"]: row[name] for row in self._metrics if row.get(name) is not None and row["step"] > since}
        step = max(scores, key=lambda step: sign * scores[step], default=None)
        if step is None or sign * scores[step] <= sign * best.progress.score:
            return None
        return (
            f"Warning: step {step} had a better {name} ({scores[step]:.4g}) than {best.path.name} "
            f"({best.progress.score:.4g}), but has no checkpoint, as `eval_steps` only validates. "
            "To keep the best step, set `save_steps` to that interval, with a `save_total_limit`."
        )

    def last_healthy_step(self) -> int | None:
        """None unless the run has diverged."""
        return last_healthy_step(self._metrics)

    def prune(self, keep: int | None) -> None:
        """The best one stays, even beyond the limit, as does the last healthy one of a run that has diverged.

        Temporary ones have a limit of their own.
        """
        best, every = self.best(), self.all()
        surplus = [each for each in every if each.progress.temporary][:-_TEMPORARY_KEPT]
        if keep and (regular := [each for each in every if not each.progress.temporary]):
            others = [checkpoint for checkpoint in regular[:-1] if checkpoint != best]
            always_kept = 1 if best in (None, regular[-1]) else 2  # the last and the best
            room = max(0, keep - always_kept)
            surplus += others[: max(0, len(others) - room)]
        if surplus and (healthy := self.last_healthy_step()):
            last_healthy = [each for each in every if each.progress.step <= healthy][-1:]
            surplus = [each for each in surplus if each not in last_healthy]
        for checkpoint in surplus:
            for path in (checkpoint.merged, checkpoint.path):
                if path.exists():
                    shutil.rmtree(path.rename(draft_of(path)))

    def remove_drafts(self) -> None:
        for stale in self._folder.glob(".checkpoint-*.partial"):
            shutil.rmtree(stale, ignore_errors=True)


def merged_of(path: Path) -> Path:
    return path.with_name(f"{path.name}-merged")


def set_aside(path: Path, why: str) -> Path:
    """Rename a checkpoint and its merged model, so that no run takes them for its own. Return its new name."""
    stem = f"{why}-{path.name}-{time.strftime('%Y%m%d-%H%M%S')}"
    names = (path.with_name(f"{stem}-{number}" if number else stem) for number in itertools.count())
    aside = next(name for name in names if not (name.exists() or merged_of(name).exists()))
    for old, new in ((merged_of(path), merged_of(aside)), (path, aside)):
        if old.exists():
            old.rename(new)
    return aside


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
        set_aside(path, "replaced")
    draft.rename(path)
