"""All of a run's rewards: which function scores which completion, and how the scores add up."""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import msgspec
import numpy as np

from suite.batch.groups import Array, Example, Image
from suite.common.metrics import Mean, Metrics, combine
from suite.config.rewards import RewardSettings
from suite.data.messages import ChatMessage, turn
from suite.rewards.builtin import BUILT_IN, SHAPING, whole_reply
from suite.rewards.calls import RewardCall, RewardCaller
from suite.rewards.functions import ATTRIBUTES, SHOWN, Keywords
from suite.rewards.rows import RewardRows


@dataclass(frozen=True)
class Attempt:
    """One completion, as the rewards get it."""

    example: Example
    answer: str | list[ChatMessage]
    ids: list[int]
    opens_reasoning: bool = False  # the prompt ends in <think>
    images: tuple[Image, ...] = ()
    environment: dict[str, Any] | None = None  # its public attributes
    failed: bool = False  # its episode is left out, so it gets no reward


@dataclass(frozen=True)
class Scores:
    """Each array has an entry per completion, and NaN where there is no reward."""

    total: Array
    passed: Array | None  # 1 or 0
    metrics: Metrics
    by_name: dict[str, Array] = field(default_factory=dict)
    logged: Metrics = field(default_factory=dict)  # by the functions; `metrics` has them too


class Rewards:
    def __init__(self, settings: RewardSettings, max_completion_length: int, watch: Callable[[], None]) -> None:
        """`watch` is called while the functions load, and raises if the run has failed elsewhere."""
        self._settings, self._watch = settings, watch
        self._caller = RewardCaller(settings, settings.builtin_options(max_completion_length))
        self._scoring = threading.Lock()  # validation may come while a later batch is being scored
        self._rows = RewardRows()

    def __enter__(self) -> Self:
        try:
            self._caller.start(self._watch)
        except BaseException:
            self._caller.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._caller.close()

    def expect(self, rows: RewardRows, further: Iterable[str] = ()) -> None:
        """Call once the data is read. The run also offers the `further` keywords."""
        self._caller.check_keywords({*rows.columns, *further, *(["image"] if rows.has_images else [])})
        self._rows = rows

    def score(
        self,
        attempts: Sequence[Attempt],
        others: Mapping[str, Sequence[float | None]] = {},
        state: Mapping[str, Any] = {},
        watch: Callable[[], None] = lambda: None,
        judge: dict[str, str] | None = None,
    ) -> Scores:
        """`others` are rewards from elsewhere, which follow the functions'. `state` becomes their `trainer_state`."""
        by_name, logged = self._call_functions(attempts, {"trainer_state": dict(state), "judge": judge}, watch)
        by_name |= {name: np.array(values, np.float64) for name, values in others.items()}
        return self._added_up(attempts, by_name, logged)

    def part_of(self, scores: Scores, attempts: Sequence[Attempt], part: slice) -> Scores:
        """Those of some of the attempts, with their share of what the functions logged."""
        share = len(attempts[part]) / len(attempts)
        logged: Metrics = {name: Mean(*np.multiply(mean, share).tolist()) for name, mean in scores.logged.items()}
        return self._added_up(attempts[part], {name: values[part] for name, values in scores.by_name.items()}, logged)

    def _added_up(self, attempts: Sequence[Attempt], by_name: dict[str, Array], logged: Metrics) -> Scores:
        if not by_name:  # the teacher alone guides the run
            return Scores(np.zeros(len(attempts)), None, {"reward": Mean(0, 0)})
        values = np.stack(list(by_name.values()))
        weights = np.array(self._settings.reward_weights or [1.0] * len(values))
        unscored = np.isnan(values).all(axis=0)
        total = np.where(unscored, np.nan, np.nansum(values * weights[:, None], axis=0))

        series = {"reward": total} | {f"rewards/{name}": row for name, row in by_name.items()}
        metrics: Metrics = {name: Mean.of(row) for name, row in series.items()}
        metrics["unscored_share"] = Mean.of(unscored)
        for task, own in self._tasks(attempts).items():
            means = {name: Mean.of(row[own]) for name, row in series.items()}
            metrics |= {f"tasks/{task}/{name}": mean for name, mean in means.items() if mean.size}
        return Scores(total, _passed(by_name), metrics | logged, by_name, logged)

    def _tasks(self, attempts: Sequence[Attempt]) -> dict[str, Array]:
        """For each task, which of the completions have it."""
        tasks = [self._rows.task(attempt.example.columns) for attempt in attempts]
        return {task: np.array([each == task for each in tasks]) for task in dict.fromkeys(tasks) if task is not None}

    def _call_functions(
        self, attempts: Sequence[Attempt], shared: dict[str, Any], watch: Callable[[], None]
    ) -> tuple[dict[str, Array], Metrics]:
        """Each function's rewards, and what it logged."""
        settings = self._settings
        keywords = _keywords(self._rows, attempts)
        replies = [whole_reply(attempt.answer, attempt.opens_reasoning) for attempt in attempts]
        sources = [attempt.example.source for attempt in attempts]
        calls, places = [], []
        for number, (spec, name) in enumerate(zip(settings.reward_funcs, settings.names, strict=True)):
            given = keywords | {"completions": replies} if spec in BUILT_IN and spec != "judge" else keywords
            for part, indices in enumerate(self._shares(name, attempts)):
                calls.append(RewardCall(spec, number + part, given, sources, shared).select(indices))
                places.append((name, indices))
        with self._scoring:
            results = self._caller.call(calls, watch)

        by_name = {name: np.full(len(attempts), np.nan) for name in settings.names}
        logged: list[Metrics] = []
        for (name, indices), result in zip(places, results, strict=True):
            by_name[name][indices] = np.array(result.rewards, np.float64)  # None becomes NaN
            size = len(indices)
            logged.append({f"rewards/{name}/{key}": Mean(value * size, size) for key, value in result.logged.items()})
        return by_name, combine(logged)

    def _shares(self, name: str, attempts: Sequence[Attempt]) -> Iterator[list[int]]:
        """The completions of each call of one function. A prompt's completions stay together."""
        settings = self._settings
        own = [index for index, each in enumerate(attempts) if name in self._rows.rewards_of(each.example, settings)]
        own = [index for index in own if not attempts[index].failed]
        groups = [list(group) for _, group in itertools.groupby(own, lambda index: id(attempts[index].example))]
        parts = min(len(groups), settings.processes if settings.split_rewards else 1)
        for part in range(parts):
            yield [index for group in groups[part::parts] for index in group]


def _passed(by_name: dict[str, Array]) -> Array:
    """Whether the first reward that applies is above 0. One that only shapes the reply counts only if it leads."""
    first, *later = by_name
    verdicts = by_name[first]
    for name in later:
        if name not in SHAPING:
            verdicts = np.where(np.isnan(verdicts), by_name[name], verdicts)
    return np.where(np.isnan(verdicts), np.nan, verdicts > 0)


def _keywords(rows: RewardRows, attempts: Sequence[Attempt]) -> Keywords:
    examples = [attempt.example for attempt in attempts]
    names = sorted(rows.columns.union(*(example.columns for example in examples)))
    keywords: Keywords = {name: [example.columns.get(name) for example in examples] for name in names}
    if rows.has_images or any(attempt.images for attempt in attempts):
        keywords[SHOWN] = [msgspec.to_builtins(attempt.images) for attempt in attempts]
    if any(attempt.environment is not None for attempt in attempts):
        keywords[ATTRIBUTES] = [attempt.environment for attempt in attempts]
    return keywords | {
        "prompts": [example.prompt for example in examples],
        "completions": list(map(_completion, attempts)),
        "completion_ids": [attempt.ids for attempt in attempts],
    }


def _completion(attempt: Attempt) -> str | list[ChatMessage]:
    """A message list where the prompt is one."""
    if isinstance(attempt.answer, str) and not isinstance(attempt.example.prompt, str):
        return [turn("assistant", attempt.answer)]
    return attempt.answer
