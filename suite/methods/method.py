"""A run's hooks in the controller, and the state of theirs that a checkpoint holds."""

import copy
import json
from pathlib import Path
from typing import Any

import numpy as np

from suite.batch.groups import Array, Example
from suite.common.errors import ConfigError, RunError
from suite.common.metrics import Metrics
from suite.config.config import Config
from suite.methods.curriculum import Curriculum
from suite.methods.hook import load_hook, metric_logger
from suite.methods.rows import Rows, row_of
from suite.weights.folder import METHOD_STATE


class Method:
    def __init__(self, config: Config, rows: Rows, checkpoint: Path | None = None) -> None:
        self.specs = config.method_code
        self.hooks = {key: load_hook(key, spec) for key, spec in self.specs.items()}
        self.built_in_estimator = config.algorithm.estimator
        self.args = copy.deepcopy(config.method.plugin_args)
        self.state: dict[str, Any] = {}  # the recipe's and the estimator's
        self.curriculum = None
        if "curriculum" in self.hooks:
            self.curriculum = Curriculum(self.hooks["curriculum"], rows, self.args, config.run.seed)
        self.files: dict[str, str] = {}  # for a checkpoint of the last whole step
        if checkpoint and (checkpoint / METHOD_STATE).exists():
            self.restore((checkpoint / METHOD_STATE).read_text(encoding="utf-8"))

    def keeps(self, example: Example, rewards: Array, step: int, metrics: Metrics) -> bool:
        """What `group_filter` says of a group."""
        if not (hook := self.hooks.get("group_filter")):
            return True
        log_metric = metric_logger(metrics)
        verdict = hook(rewards=rewards.copy(), row=row_of(example), step=step, args=self.args, log_metric=log_metric)
        if verdict is None or isinstance(verdict, str) or np.ndim(verdict):
            raise RunError(f"{hook.name} returned {verdict!r:.200} for the row {example.source}. Return True or False.")
        return bool(verdict)

    def end_step(self, step: int) -> Metrics:
        """Take down the state now, since the next step may change it and then fail. Return the curriculum's metrics."""
        metrics = self.curriculum.end_step(step) if self.curriculum else {}
        if self.state or self.curriculum:
            _check_plain(self.state)
            saved = {"state": self.state, "curriculum": self.curriculum.saved() if self.curriculum else None}
            try:
                self.files = {METHOD_STATE: json.dumps(saved, default=_array_as_list)}
            except (TypeError, ValueError) as error:
                problem = f"`state_dict` of {self.hooks['curriculum'].name} cannot be saved as JSON: {error}"
                raise RunError(f"{problem}. Use numbers, texts, lists, arrays and dicts.") from None
        else:
            self.files = {}
        return metrics

    def restore(self, text: str) -> None:
        try:
            saved = json.loads(text)
        except ValueError as error:
            problem = f"the last checkpoint's {METHOD_STATE} is damaged ({error})"
            raise ConfigError(f"{problem}. Move that checkpoint away to go on without it.") from None
        self.state.update(saved["state"])
        if self.curriculum and saved["curriculum"]:
            self.curriculum.restore(saved["curriculum"])
        self.files = {METHOD_STATE: text}


def _array_as_list(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"it holds a {type(value).__name__}")
    return value.tolist()


def _check_plain(value: Any) -> None:
    """`state` has no `load_state_dict` to convert it back, so it may hold only what JSON returns unchanged."""
    if type(value) is list or (type(value) is dict and all(isinstance(key, str) for key in value)):
        for each in value.values() if isinstance(value, dict) else value:
            _check_plain(each)
    elif not isinstance(value, str | int | float | None):
        problem = f"the method's `state` holds {value!r:.200}, which would not come back the same on resuming"
        raise RunError(f"{problem}. Use Python's numbers, texts and lists, and dicts with texts as keys.")
