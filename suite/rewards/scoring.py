"""All of a run's rewards, called side by side and added up."""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

from suite.batch.groups import Array, Example
from suite.common import debugger
from suite.common.errors import RunError
from suite.common.metrics import Mean, Metrics
from suite.config.sections import RewardSettings
from suite.data.messages import ChatMessage, turn
from suite.plugins.pool import CallFailed, PluginPool, PluginProcess, ProcessDied
from suite.rewards.functions import Keywords, RewardResult, call_reward, load_rewards, one_by_one


@dataclass(frozen=True)
class Scores:
    total: Array  # per completion; NaN where every function returned None
    first: Array | None  # the first reward alone, which says whether a completion passes
    metrics: Metrics


class Rewards:
    def __init__(self, settings: RewardSettings, max_completion_length: int, watch: Callable[[], None]) -> None:
        """`watch` is called while the functions load, and raises if the run has failed elsewhere."""
        self._settings, self._watch = settings, watch
        self._specs = list(settings.reward_funcs)
        self._options = settings.builtin_options(max_completion_length)
        self._scoring = threading.Lock()  # validation may come while a later batch is being scored
        self._death = ""  # what to report of a dead process, if the search for its row comes to nothing
        self.columns: set[str] = set()  # of the whole data set, once it is read
        names = [spec.rpartition(":")[2] for spec in self._specs]
        self._names = [name if names.count(name) == 1 else f"{name}_{index}" for index, name in enumerate(names)]
        workers = settings.reward_workers
        self._workers = len(self._specs) if workers is None else min(workers, len(self._specs))
        shares = [self._specs[index :: self._workers] for index in range(self._workers)]
        self._pool = PluginPool([PluginProcess("reward", partial(load_rewards, *share)) for share in shares])

    def __enter__(self) -> Self:
        if not self._workers:
            load_rewards(*self._specs)
        try:
            loading = [self._pool.submit(PluginProcess.start, home) for home in range(self._workers)]
            self._wait(loading, "loading", max(self._settings.reward_timeout, 300), self._watch)
        except BaseException:
            self._pool.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.close()

    def score(
        self,
        examples: list[Example],
        answers: Sequence[str | list[ChatMessage]],
        ids: list[list[int]],
        others: Mapping[str, Sequence[float]] = {},
        watch: Callable[[], None] = lambda: None,
    ) -> Scores:
        """Each list has an entry per completion. `others` are rewards from elsewhere, which follow the functions'."""
        keywords = _keywords(self.columns, examples, answers, ids)
        with self._scoring:
            results = self._call_all(keywords, [example.source for example in examples], watch)
        results += [(list(values), {}) for values in others.values()]
        if not results:  # the teacher alone guides the run
            return Scores(np.zeros(len(ids)), None, {"reward": Mean(0, 0)})
        values = np.array([rewards for rewards, _ in results], np.float64)  # None becomes NaN
        weights = np.array(self._settings.reward_weights or [1.0] * len(values))
        unscored = np.isnan(values).all(axis=0)
        total = np.where(unscored, np.nan, np.nansum(values * weights[:, None], axis=0))
        metrics: Metrics = {"reward": Mean.of(total), "unscored_share": Mean.of(unscored)}
        for name, row, (_, logged) in zip([*self._names, *others], values, results, strict=True):
            metrics[f"rewards/{name}"] = Mean.of(row)
            metrics |= {f"rewards/{name}/{key}": Mean(value * len(row), len(row)) for key, value in logged.items()}
        return Scores(total, values[0], metrics)

    def _call_all(self, keywords: Keywords, sources: list[str], watch: Callable[[], None]) -> list[RewardResult]:
        if not self._workers:
            return [call_reward(spec, keywords, sources, self._options) for spec in self._specs]
        tasks = [partial(self._call, spec, keywords, sources) for spec in self._specs]
        calls = [self._pool.submit(task, home) for home, task in enumerate(tasks)]
        rows = ", ".join(list(dict.fromkeys(sources))[:4])
        return self._wait(calls, f"scoring the rows {rows}", self._settings.reward_timeout, watch)

    def _call(self, spec: str, keywords: Keywords, sources: list[str], process: PluginProcess) -> RewardResult:
        try:
            return process.call(call_reward, spec, keywords, sources, self._options)
        except ProcessDied as death:
            self._death = f"the reward {spec} failed on the batch that starts with {sources[0]}: {death}."
        for source, single in one_by_one(keywords, sources):
            try:
                process.call(call_reward, spec, single, [source], self._options)
            except ProcessDied as death:
                raise RunError(f"the reward {spec} failed on the row {source}: {death}.") from None
            except CallFailed:
                continue  # it may need a whole group
        raise RunError(self._death)

    def _wait(self, calls: list[Future[Any]], doing: str, limit: float, watch: Callable[[], None]) -> list[Any]:
        deadline = debugger.clock() + limit
        while True:
            done, waiting = futures.wait(calls, 0.1, futures.FIRST_EXCEPTION)
            results = [call.result() for call in calls if call in done]
            if not waiting:
                return results
            watch()
            if debugger.clock() > deadline:
                late = next(spec for spec, call in zip(self._specs, calls, strict=False) if call in waiting)
                problem = f"the reward {late} was still {doing} after {limit:g} s"
                raise RunError(self._death or f"{problem}. If it is slow, raise `reward_timeout`.")


def _keywords(
    columns: set[str], examples: list[Example], answers: Sequence[str | list[ChatMessage]], ids: list[list[int]]
) -> Keywords:
    names = sorted(columns.union(*(example.columns for example in examples)))
    return {name: [example.columns.get(name) for example in examples] for name in names} | {
        "prompts": [example.prompt for example in examples],
        "completions": [
            [turn("assistant", answer)] if isinstance(answer, str) and not isinstance(example.prompt, str) else answer
            for example, answer in zip(examples, answers, strict=True)
        ],
        "completion_ids": ids,
    }
