"""Saving a checkpoint, which the workers may go on writing during the next steps."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from suite.checkpoint.checkpoints import (
    FORMAT_VERSION,
    Checkpoint,
    Checkpoints,
    Progress,
    Record,
    begin_draft,
    complete,
    draft_of,
)
from suite.common.errors import ConfigError, RunError, WorkerFault
from suite.config.config import Config
from suite.data.tokenizer import Tokenizer
from suite.models.families import read_architecture
from suite.rpc.messages import Commit, Save
from suite.rpc.workers import Workers
from suite.weights.adapters import choose_adapters
from suite.weights.folder import CRITIC, OPTIMIZER, RECORD, Description, describe_adapter, describe_model


class Saver:
    def __init__(
        self,
        config: Config,
        workers: Workers,
        tokenizer: Tokenizer,
        source: Path,
        description: Description,
        experiment: dict[str, Any],
        saved: Callable[[Path], None],
    ) -> None:
        """`source` is the model that the run started from, and `saved` hears of each whole checkpoint."""
        self._config, self._workers, self._tokenizer, self._source = config, workers, tokenizer, source
        self._description, self._experiment, self._saved = description, experiment, saved
        self._checkpoints = Checkpoints(config.run.output_dir)
        self._adapters = choose_adapters(config.lora, read_architecture(source))
        self._limit = config.runtime.save_timeout, "save_timeout"
        self._pending: tuple[Checkpoint, float] | None = None
        self.seconds: float | None = None  # from the start of the last save until it was seen to be whole

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        """Where the workers are well and the error is the controller's, a pending checkpoint is not lost."""
        if isinstance(error, Exception) and not isinstance(error, WorkerFault):
            with contextlib.suppress(ConfigError, RunError, OSError):
                self.settle(wait=True)

    def save(self, progress: Progress, wait: bool, to_resume: bool) -> None:
        """A checkpoint `to_resume` from holds the optimizer's state, whatever the settings say."""
        self.settle(wait=True)
        config, workers, description, started = self._config, self._workers, self._description, time.monotonic()
        path = config.run.output_dir / f"checkpoint-{progress.step}"
        draft = begin_draft(path)
        command = Save(
            str(draft),
            optimizer=to_resume or not config.run.no_save_optim,
            overlap=config.run.async_save and not wait,
        )
        for learner in (draft, draft / CRITIC) if "critic" in config.models else (draft,):
            (learner / OPTIMIZER if command.optimizer else learner).mkdir(parents=True, exist_ok=True)
        with workers.together():
            calls = [workers.send(worker, command) for worker in workers.of("train")]
        self._tokenizer.save(draft, chat_template=description.head != "embedding", pad_token_id=description.pad_token)
        if self._adapters:
            describe_adapter(draft, config.model.model, self._adapters, description.head)
        else:
            describe_model(draft, self._source, description)
        workers.wait(calls, "save", *self._limit)
        record = Record(FORMAT_VERSION, progress, config.higher_is_better, description, self._experiment)
        self._pending = Checkpoint(path, record), started
        self.settle(wait=not command.overlap)

    def settle(self, wait: bool) -> None:
        """Give the pending checkpoint its name, if all its files are written."""
        if not (self._pending and self._workers.call(self._workers.of("train"), Commit(wait), *self._limit)[0].done):
            return
        (checkpoint, started), self._pending = self._pending, None
        (draft_of(checkpoint.path) / RECORD).write_bytes(msgspec.json.format(msgspec.json.encode(checkpoint.record)))
        complete(checkpoint.path)
        self.seconds = time.monotonic() - started
        self._saved(checkpoint.path)
        self.tidy()

    def tidy(self) -> None:
        """What follows a save. It is repeated after a resume, since a kill may have come in between."""
        self._checkpoints.remove_drafts()
        last = self._checkpoints.latest()
        merges = self._adapters and self._config.lora.merge_lora
        if merges and last and not last.progress.temporary and not last.merged.exists():
            last.export(last.merged)
        self._checkpoints.prune(self._config.run.save_total_limit)
