"""All of a run's rewards, called side by side and added up."""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from suite.batch.groups import Array, Example
from suite.common import debugger
from suite.common.errors import RunError
from suite.common.metrics import Mean, Metrics
from suite.config.sections import RewardSettings
from suite.data.messages import ChatMessage, turn
from suite.rewards.plugins import Keywords, Result, call_reward, load_reward
from suite.rewards.process import RewardProcess


@dataclass(frozen=True)
class Scores:
    total: Array  # per completion; NaN where every function returned None
    first: Array | None  # the first reward alone, which says whether a completion passes
    metrics: Metrics


class Rewards:
    def __init__(self, settings: RewardSettings, max_completion_length: int, watch: Callable[[], None]) -> None:
        """`watch` is called while the functions load, and raises if the run has failed elsewhere."""
        self._settings, self._specs, self._watch = settings, list(settings.reward_funcs), watch
        self._options = settings.builtin_options(max_completion_length)
        self._scoring = threading.Lock()  # validation may come while a later batch is being scored
        self.columns: set[str] = set()  # of the whole data set, once it is read
        names = [spec.rpartition(":")[2] for spec in self._specs]
        self._names = [name if names.count(name) == 1 else f"{name}_{index}" for index, name in enumerate(names)]
        self._lanes: list[tuple[RewardProcess, ThreadPoolExecutor]] = []

    def __enter__(self) -> Self:
        workers = self._settings.reward_workers
        count = len(self._specs) if workers is None else min(workers, len(self._specs))
        try:
            for lane in range(count):
                self._lanes.append((RewardProcess(self._specs[lane::count]), ThreadPoolExecutor(1)))
            loading = [thread.submit(process.await_loading) for process, thread in self._lanes]
            self._wait(loading, "loading", self._watch)
        except BaseException:
            self.__exit__()
            raise
        for spec in () if self._lanes else self._specs:
            load_reward(spec)
        return self

    def __exit__(self, *_: object) -> None:
        for process, thread in self._lanes:
            process.close()
            thread.shutdown(wait=False, cancel_futures=True)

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

    def _call_all(self, keywords: Keywords, sources: list[str], watch: Callable[[], None]) -> list[Result]:
        if not self._lanes:
            return [call_reward(spec, keywords, sources, self._options) for spec in self._specs]
        calls = []
        for index, spec in enumerate(self._specs):
            process, thread = self._lanes[index % len(self._lanes)]
            calls.append(thread.submit(process.call, spec, keywords, sources, self._options))
        return self._wait(calls, f"scoring the rows {', '.join(list(dict.fromkeys(sources))[:4])}", watch)

    def _wait(self, calls: list[Future[Any]], doing: str, watch: Callable[[], None]) -> list[Any]:
        limit = self._settings.reward_timeout
        deadline = debugger.clock() + (max(limit, 300) if doing == "loading" else limit)
        while True:
            done, waiting = futures.wait(calls, 0.1, futures.FIRST_EXCEPTION)
            results = [call.result() for call in calls if call in done]
            if not waiting:
                return results
            watch()
            if debugger.clock() > deadline:
                late = next(spec for spec, call in zip(self._specs, calls, strict=False) if call in waiting)
                raise RunError(
                    f"the reward {late} was still {doing} after {limit:g} s. If it is slow, raise `reward_timeout`."
                )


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
