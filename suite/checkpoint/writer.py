"""Saving a checkpoint, which the workers may go on writing during the next steps."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import msgspec

from suite.checkpoint.checkpoints import (
    FORMAT_VERSION,
    Checkpoint,
    Checkpoints,
    Origin,
    Progress,
    Record,
    begin_draft,
    complete,
    draft_of,
    set_aside,
)
from suite.checkpoint.damage import Verification
from suite.checkpoint.merging import Merges
from suite.common.checksums import checksums
from suite.common.errors import ConfigError, RunError, Stopped, WorkerFault
from suite.common.json_log import replace_text
from suite.config.architectures import config_changes, run_architecture
from suite.config.config import Config
from suite.data.tokenizer import Tokenizer
from suite.models.hub import config_folder
from suite.rpc.messages import Commit, Save
from suite.rpc.workers import Workers
from suite.weights.adapters import choose_adapters
from suite.weights.folder import (
    CRITIC,
    OPTIMIZER,
    RECORD,
    Description,
    describe_adapter,
    describe_generation,
    describe_model,
    describe_processor,
    make_tokenizer_portable,
)


class SavedModel(NamedTuple):
    """What a checkpoint holds beside the weights."""

    source: Path  # the model that the run started from
    tokenizer: Tokenizer
    description: Description


class CheckpointWriter:
    def __init__(
        self,
        config: Config,
        workers: Workers,
        model: SavedModel,
        origin: Origin,
        verification: Verification,
        saved: Callable[[Path], None],
        follow_folder: Callable[[], None],
    ) -> None:
        """`verification` is of the checkpoint that the run resumed from. `saved` is called with each whole one."""
        self._config = config
        self._workers = workers
        self._model = model
        self._origin = origin
        self._verification = verification
        self._follow_folder = follow_folder
        self._saved = saved
        self._checkpoints = Checkpoints(config.run.output_dir)
        self._limit = config.runtime.save_timeout, "save_timeout"
        self._pending: tuple[Checkpoint, float] | None = None
        self._merges = Merges(model.source)
        self._prune_is_due = True
        self.seconds: float | None = None  # from the start of the last save until it was seen to be whole

    def __enter__(self) -> None:
        """What follows a save is repeated after a resume, since a kill may have come in between."""
        self._checkpoints.remove_drafts()
        for last in [each for each in self._checkpoints.all() if not each.progress.temporary][-1:]:
            self._follow_up(last)
        self._merge_and_prune(wait=False)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        """Where the workers are well and the error is the controller's, a pending checkpoint is not lost.

        A run that will go on after a stop or a fault does not wait for a merge, but does it again then.
        """
        with contextlib.closing(self._merges):
            if error is None:
                self._merge_and_prune(wait=True)
            elif isinstance(error, Exception) and not isinstance(error, WorkerFault):
                with contextlib.suppress(ConfigError, RunError, OSError):
                    self.commit(wait=True)
                    self._merge_and_prune(wait=not isinstance(error, Stopped))

    def save(self, progress: Progress, texts: dict[str, str], wait: bool, to_resume: bool) -> None:
        """`texts` are further files. One `to_resume` from holds the optimizer's state, whatever the settings say."""
        self.commit(wait=True)
        started = time.monotonic()
        config, workers = self._config, self._workers
        source, tokenizer, description = self._model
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
        for name, text in texts.items():
            (draft / name).write_text(text, encoding="utf-8")
        tokenizer.save(draft, chat_template=description.head != "embedding", pad_token_id=description.pad_token)
        make_tokenizer_portable(draft)
        self._describe(draft, config.models["policy"], source, description)
        if critic_source := config.models.get("critic"):
            critic = config_folder(critic_source)
            changes = config_changes(config, critic)
            scoring = replace(description, head="score", pad_token=tokenizer.classifier_pad_token_id)
            self._describe(draft / CRITIC, critic_source, critic, replace(scoring, config_changes=changes))
        workers.wait(calls, "save", *self._limit)
        record = Record(FORMAT_VERSION, progress, config.higher_is_better, description, **self._origin._asdict())
        record.metric = config.best_metric
        self._pending = Checkpoint(path, record), started
        self.commit(wait=not command.overlap)

    def amend(self, progress: Progress) -> None:
        """Change what the checkpoint that the run resumed from says of its step."""
        self._verification.passed(wait=True)
        path = self._config.run.output_dir / f"checkpoint-{progress.step}"
        record = msgspec.structs.replace(Checkpoint.open(path).record, progress=progress)
        replace_text(path / RECORD, [msgspec.json.format(msgspec.json.encode(record)).decode()])
        self._follow_up(Checkpoint(path, record))
        self._merge_and_prune(wait=False)

    def _describe(self, folder: Path, name: str, source: Path, description: Description) -> None:
        if adapters := choose_adapters(self._config.lora, run_architecture(self._config, source)):
            describe_adapter(folder, name, adapters, description.head)
            describe_generation(folder, source, description)
            describe_processor(folder, source, description.processor_kwargs)
        else:
            describe_model(folder, source, description)

    def commit(self, wait: bool) -> None:
        """Give the pending checkpoint its name, if all its files are written. It never waits for a merge."""
        self._follow_folder()
        self._merge_and_prune(wait=False)
        if not (self._verification.passed(wait and bool(self._pending)) and self._pending):
            return
        replies = self._workers.call(self._workers.of("train"), Commit(wait), *self._limit)
        if not replies[0].done:
            return
        self._follow_folder()
        checkpoint, started = self._pending
        self._pending = None
        draft = draft_of(checkpoint.path)
        files = {name: checksum for reply in replies for name, checksum in reply.files.items()}
        small = [path for path in draft.rglob("*") if path.is_file() and str(path.relative_to(draft)) not in files]
        checkpoint.record.files = dict(sorted((files | checksums(draft, small)).items()))
        (draft / RECORD).write_bytes(msgspec.json.format(msgspec.json.encode(checkpoint.record)))
        if checkpoint.merged.exists():  # of an earlier checkpoint of this step
            set_aside(checkpoint.path, "replaced")
        complete(checkpoint.path)
        self.seconds = time.monotonic() - started
        self._saved(checkpoint.path)
        self._follow_up(checkpoint)
        self._merge_and_prune(wait=False)

    def _follow_up(self, checkpoint: Checkpoint) -> None:
        lora = self._config.lora
        if lora.enabled and lora.merge_lora and not checkpoint.progress.temporary:
            self._merges.add(checkpoint)
        self._prune_is_due = True

    def _merge_and_prune(self, wait: bool) -> None:
        """Pruning comes between merges, so that none loses its checkpoint, and no old merge goes before a new one."""
        if not self._verification.passed(wait=False):
            return  # the earlier checkpoints may still be needed
        if not self._merges.running:
            self._merges.start_next()
        while self._prune_is_due and self._merges.idle(wait):
            self._checkpoints.prune(self._config.run.save_total_limit)
            self._prune_is_due = self._merges.start_next()
