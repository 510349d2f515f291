"""A user's choice of the rows that each step trains on."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from suite.batch.groups import Array, Example
from suite.common.errors import ConfigError, RunError
from suite.common.metrics import Metrics
from suite.methods.hook import Hook, metric_logger
from suite.methods.rows import Rows


class Curriculum:
    """Only the main thread calls it, so the order of the calls never depends on timing.

    Each step is chosen once and observed once, also across a resume: with `max_lag` its state is some steps ahead of
    the checkpoint's, so those steps' rows are saved with it.
    """

    def __init__(self, hook: Hook, rows: Rows, args: Mapping[str, Any], seed: int) -> None:
        self._name, self._rows, self._args = hook.name, rows, args
        self._instance = hook(args=args, rows=rows, seed=seed)
        self._chosen: dict[int, list[int]] = {}  # for the steps that are not yet taken
        self._logged: dict[int, Metrics] = {}
        if not hasattr(self._instance, "choose"):
            raise ConfigError(f"{self._name} has no method `choose`. Name a class with `choose(step, count, rows)`.")
        if hasattr(self._instance, "state_dict") != hasattr(self._instance, "load_state_dict"):
            raise ConfigError(f"{self._name} has only one of `state_dict` and `load_state_dict`. Add the other.")

    def choose(self, step: int, count: int) -> list[Example]:
        if len(self._chosen.get(step, ())) != count:
            self._chosen[step] = self._checked(self._call("choose", step, count=count), count)
        return [self._rows.examples[number] for number in self._chosen[step]]

    def observe(self, step: int, rewards: Array) -> None:
        if hasattr(self._instance, "observe"):
            self._call("observe", step, numbers=list(self._chosen[step]), rewards=rewards.copy())

    def end_step(self, step: int) -> Metrics:
        """Return what it logged for the step."""
        self._chosen.pop(step, None)
        return self._logged.pop(step, {})

    def saved(self) -> dict[str, Any]:
        return {"state": self._state(), "chosen": self._chosen}

    def restore(self, saved: Mapping[str, Any]) -> None:
        self._chosen = {int(step): numbers for step, numbers in saved["chosen"].items()}
        if hasattr(self._instance, "load_state_dict"):
            with self._method("load_state_dict").blamed():
                self._instance.load_state_dict(saved["state"])

    def check_restored(self, other: "Curriculum") -> None:
        """`other` was restored from this one's saved state, and must have the same."""
        before, after = self._state(), other._state()
        if json.dumps(_plain(before), sort_keys=True) != json.dumps(_plain(after), sort_keys=True):
            problem = f"{self._name} would not resume as it was: its state {before!r:.200} came back as {after!r:.200}"
            raise ConfigError(f"{problem}. JSON makes every key a text; convert it back in `load_state_dict`.")

    def _state(self) -> Any:
        return self._method("state_dict")() if hasattr(self._instance, "state_dict") else None

    def _method(self, name: str) -> Hook:
        return Hook(f"`{name}` of {self._name}", getattr(self._instance, name))

    def _call(self, name: str, step: int, **offered: Any) -> Any:
        log_metric = metric_logger(self._logged.setdefault(step, {}))
        return self._method(name)(**offered, rows=self._rows, step=step, args=self._args, log_metric=log_metric)

    def _checked(self, returned: Any, count: int) -> list[int]:
        try:
            numbers = np.array(list(returned))
        except (TypeError, ValueError):
            numbers = np.zeros(0)
        if numbers.shape != (count,) or numbers.dtype.kind not in "iu":
            raise RunError(f"`choose` of {self._name} returned {returned!r:.200}. Return {count} row numbers.")
        if outside := [number for number in numbers.tolist() if not 0 <= number < len(self._rows)]:
            limits = f"they go from 0 to {len(self._rows) - 1}"
            raise RunError(f"`choose` of {self._name} returned the row number {outside[0]}, but {limits}.")
        return numbers.tolist()


def _plain(value: Any) -> Any:
    """Without the differences that do not matter, such as that between a list and an array. Keys keep their type."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {repr(_plain(key)): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return float(value) if isinstance(value, int) else value
