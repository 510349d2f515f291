"""What the rewards learn from the rows before a run starts: their tasks, and whether they can be scored."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from suite.batch.groups import Example
from suite.common.errors import ConfigError
from suite.config.rewards import RewardSettings
from suite.data.dataset import Data
from suite.rewards.builtin import NEED_ANSWERS
from suite.rewards.row_answers import accepted_answers, answer_columns, row_answer

_SAMPLED_ROWS = 1000
_TASK_COLUMNS = ("task", "data_source")  # ms-swift's and verl's
_MOST_TASKS = 32
_LONGEST_TASK = 64  # characters


@dataclass(frozen=True)
class RewardRows:
    columns: frozenset[str] = frozenset()  # of the whole data set
    task_column: str | None = None
    notices: tuple[str, ...] = ()
    has_images: bool = False

    @classmethod
    def of(cls, settings: RewardSettings, data: Data) -> Self:
        """From rows spread evenly over the training and the validation data."""
        columns = frozenset(data.train.columns | data.validation.columns)
        sample = [
            rows[int(index)]
            for rows in (data.train, data.validation)
            for index in np.linspace(0, len(rows) - 1, min(len(rows), _SAMPLED_ROWS))
        ]
        rows = cls(columns, _task_column(settings, columns, sample))
        graded = [each for each in sample if set(NEED_ANSWERS) & set(rows.rewards_of(each, settings))]
        if "judge" in settings.reward_funcs and not (settings.judge_rubric or "rubric" in columns):
            raise ConfigError("the reward `judge` needs a rubric. Set `judge_rubric`, or give the rows a `rubric`.")
        has_images = any(example.group.images for example in sample)
        return cls(columns, rows.task_column, tuple(_check_answers(graded, columns)), has_images)

    def task(self, columns: Mapping[str, Any]) -> str | None:
        value = columns.get(self.task_column) if self.task_column else None
        return None if value is None else str(value).strip()

    def rewards_of(self, example: Example, settings: RewardSettings) -> Sequence[str]:
        """The names of the functions that score a row."""
        if not settings.task_rewards:
            return settings.names
        if (task := self.task(example.columns)) not in settings.task_rewards:
            problem = f"the row {example.source} has the task {task!r}, which `task_rewards` does not list"
            raise ConfigError(f"{problem}. Add it, or correct the row's `{self.task_column}`.")
        return settings.task_rewards[str(task)]


def _task_column(settings: RewardSettings, columns: frozenset[str], sample: list[Example]) -> str | None:
    candidates = [settings.task_column] if settings.task_column else _TASK_COLUMNS
    column = next((name for name in candidates if name in columns), None)
    if settings.task_column or settings.task_rewards:
        if not column:
            problem = f"the rows have no column `{candidates[0]}` to give their task, only {sorted(columns)}"
            raise ConfigError(f"{problem}. Name it with `task_column`.")
        return column
    tasks = {str(example.columns.get(column)) for example in sample} if column else set()
    holds_labels = 1 < len(tasks) <= _MOST_TASKS and max(map(len, tasks)) <= _LONGEST_TASK
    return column if holds_labels else None


def _check_answers(graded: list[Example], columns: frozenset[str]) -> Iterator[str]:
    """Yield notices."""
    fix = "Name it with `columns: {yours: answer}`."
    if graded and not answer_columns(columns):
        raise ConfigError(
            f"`accuracy` or `cosine` needs the right answer, but the rows' columns are {sorted(columns)}. {fix}"
        )
    unusable = [example for example in graded if not accepted_answers(row_answer(example.columns))]
    if unusable:
        answer = row_answer(unusable[0].columns)
        found = "none" if answer is None else f"{answer!r:.60}"
        problem = f"{len(unusable)} of {len(graded)} rows that were looked at have no answer that a reply could match"
        yield f"{problem}, so the built-in rewards leave them unscored: {unusable[0].source} has {found}. {fix}"
