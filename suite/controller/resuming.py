"""Which checkpoint a run goes on from, and whether it is still the run that wrote it."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from suite.checkpoint.checkpoints import Checkpoint, Checkpoints, Origin, set_aside
from suite.checkpoint.damage import Damaged, Verification, edited_descriptions
from suite.checkpoint.run_folder import ARGUMENTS, NEW_RATES, read_arguments
from suite.common.errors import ConfigError
from suite.common.json_log import write_json
from suite.config.config import Config
from suite.config.experiment import (
    NAMING_MODELS,
    check_same,
    experiment,
    model_key,
    noted_settings,
    rates,
    refuse_changes,
)
from suite.models.hub import commit_of
from suite.models.identity import ModelIdentity, identify_all
from suite.plugins.digests import code_digests


def pin_models(config: Config) -> Config:
    """Each model from the hub stays at the commit that the job was queued with, or that the run began with."""
    readable, _ = Checkpoints(config.run.output_dir).survey()
    commits = (readable[-1].record.commits if readable else {}) | config.commits
    on_hub = {source for source in config.model_sources.values() if not Path(source).is_absolute()}
    return config.model_copy(update={"commits": {name: commits.get(name) or commit_of(name) for name in on_hub}})


class Resumption:
    """It changes no file before `begin`, since the run may still be refused."""

    def __init__(self, config: Config, damaged: list[Damaged]) -> None:
        """`damaged` is what earlier attempts have found. `begin` empties it."""
        self._config = config
        self._folder = config.run.output_dir
        self._found_earlier = damaged
        self._experiment = experiment(config)
        self._models: dict[str, ModelIdentity] = {}
        self._code = code_digests(spec for _, spec in config.plugins)

        whole, self._damaged = Checkpoints(self._folder).survey(damaged)
        if self._damaged and not whole:
            problem = f"{self._damaged[-1].finding}, and the run has no other whole checkpoint"
            raise ConfigError(f"{config.name}: {problem}. Restore it from a copy, or start afresh with --restart.")
        self._stored = whole[-1].record.experiment | self._new_rates() if whole else {}
        self._diverged = self._diverged_checkpoints(whole)
        self.checkpoint = next((each for each in reversed(whole) if each not in self._diverged), None)
        self._record = whole[-1].record if whole else None
        if self._record and self._record.models:  # an older record knows the models only by their names
            self._stored = {key: value for key, value in self._stored.items() if key not in NAMING_MODELS}
        check_same(config, self._stored, self._experiment)
        self.changes = self._changes()

    def _new_rates(self) -> dict[str, Any]:
        path = self._folder / NEW_RATES
        try:
            return dict(json.loads(path.read_bytes())) if path.exists() else {}
        except (ValueError, TypeError) as error:
            raise ConfigError(f"{path} is damaged ({error}). Delete it.") from None

    def _diverged_checkpoints(self, whole: list[Checkpoint]) -> list[Checkpoint]:
        """A run that has diverged may go on at other rates, and then leaves these behind."""
        now = rates(self._config)
        self._changed_rates = [key for key, value in now.items() if self._stored.get(key, value) != value]
        healthy = Checkpoints(self._folder).last_healthy_step() if self._changed_rates else None
        if healthy is None:
            return []
        self._stored = self._stored | now
        return [each for each in whole if each.progress.step > healthy]

    def check_inputs(self, models: dict[str, Path], rows: str) -> None:
        """`rows` is the fingerprint of the training rows."""
        self._models = identify_all(models)
        if self._record and self._record.models:
            refuse_changes(self._config, list(self._model_changes(self._record.models)))
        self.check(rows=rows)

    def _model_changes(self, stored: dict[str, ModelIdentity]) -> Iterator[str]:
        for part in sorted(stored.keys() | self._models.keys()):
            key = model_key(part)
            if part not in stored or part not in self._models:
                yield f"`{key}` was {'removed' if part in stored else 'added'}"
            elif difference := stored[part].difference(self._models[part]):
                source = self._config.model_sources[part]
                if part == "policy" or source != self._config.model.source:
                    yield f"`{key}` ({source}) has {difference} than the run began with"
                elif stored[part] != stored["policy"]:
                    yield f"`{key}` was another model than `model`"

    def check(self, **values: str) -> None:
        """Further parts of the experiment, as they become known."""
        self._experiment |= values
        check_same(self._config, self._stored, values)

    def verify(self) -> Verification:
        if not self.checkpoint:
            return Verification(self._folder, {})
        return Verification(self.checkpoint.path, self.checkpoint.record.files)

    @property
    def origin(self) -> Origin:
        return Origin(self._experiment, self._models, self._config.commits, self._code, noted_settings(self._config))

    def _changes(self) -> list[str]:
        """What is allowed to differ from the checkpoint, but makes the steps to come differ in kind."""
        if not self.checkpoint:
            return []
        record = self.checkpoint.record
        changes = [f"{name} was edited" for name, now in self._code.items() if record.code.get(name, now) != now]
        before = (record.noted or read_arguments(self._folder)) | record.experiment
        now = noted_settings(self._config) | rates(self._config)
        for key, value in now.items():
            if before.get(key, value) != value:
                changes.append(f"`{key}` was {json.dumps(before[key])} and is {json.dumps(value)}")
        return changes

    def begin(self) -> Iterator[str]:
        """Set aside what the run will not go on from, and say so."""
        for damage in self._damaged:
            yield f"Warning: {damage.finding}. That checkpoint is now {set_aside(damage.checkpoint, 'damaged').name}."
        self._found_earlier.clear()
        for checkpoint in self._diverged:
            name = set_aside(checkpoint.path, "diverged").name
            yield f"Note: the run had diverged by step {checkpoint.progress.step}, so that checkpoint is now {name}."
        if (self._folder / ARGUMENTS).exists() and not read_arguments(self._folder):
            yield f"Note: {self._folder / ARGUMENTS} is damaged, and is written anew."
        if not self.checkpoint:
            (self._folder / NEW_RATES).unlink(missing_ok=True)
            return
        if self._changed_rates:
            write_json(self._folder / NEW_RATES, rates(self._config))
        if edited := edited_descriptions(self.checkpoint.path, self.checkpoint.record.files):
            yield f"Note: {self.checkpoint.path} no longer has the {', '.join(edited)} that it was saved with."
