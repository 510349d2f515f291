"""All of a run's rewards, called side by side and added up."""

import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from suite.config.sections import RewardSettings
from suite.data.batch import Array, Example
from suite.errors import RunError
from suite.rewards.plugins import Keywords, Result, call_reward, load_reward
from suite.rewards.process import RewardProcess
from suite.telemetry.metrics import Mean, Metrics


@dataclass(frozen=True)
class Scores:
    total: Array  # per completion; NaN where every function returned None
    first: Array | None  # the first reward alone, which says whether a completion passes
    metrics: Metrics


class Rewards:
    def __init__(self, settings: RewardSettings, max_completion_length: int, watch: Callable[[], None]) -> None:
        """`watch` is called while waiting, and raises if the run has failed elsewhere."""
        self._settings, self._specs, self._watch = settings, list(settings.reward_funcs), watch
        self._options = settings.builtin_options(max_completion_length)
        self.model: Callable[[list[Example], list[str]], Array] | None = None  # a reward model, once it is loaded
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
            self._wait(loading, "loading")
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

    def score(self, examples: list[Example], texts: list[str], ids: list[list[int]]) -> Scores:
        """Each argument has an entry per completion."""
        results = self._call_all(
            _keywords(self.columns, examples, texts, ids), [example.source for example in examples]
        )
        if self.model:
            results.append((self.model(examples, texts).tolist(), {}))
        if not results:  # the teacher alone guides the run
            return Scores(np.zeros(len(texts)), None, {"reward": Mean(0, 0)})
        values = np.array([rewards for rewards, _ in results], np.float64)  # None becomes NaN
        weights = np.array(self._settings.reward_weights or [1.0] * len(values))
        unscored = np.isnan(values).all(axis=0)
        total = np.where(unscored, np.nan, np.nansum(values * weights[:, None], axis=0))
        metrics: Metrics = {"reward": Mean.of(total), "unscored_share": Mean.of(unscored)}
        for name, row, (_, logged) in zip([*self._names, "reward_model"], values, results, strict=False):
            metrics[f"rewards/{name}"] = Mean.of(row)
            metrics |= {f"rewards/{name}/{key}": Mean(value * len(row), len(row)) for key, value in logged.items()}
        return Scores(total, values[0], metrics)

    def _call_all(self, keywords: Keywords, sources: list[str]) -> list[Result]:
        if not self._lanes:
            return [call_reward(spec, keywords, sources, self._options) for spec in self._specs]
        calls = []
        for index, spec in enumerate(self._specs):
            process, thread = self._lanes[index % len(self._lanes)]
            calls.append(thread.submit(process.call, spec, keywords, sources, self._options))
        return self._wait(calls, f"scoring the rows {', '.join(list(dict.fromkeys(sources))[:4])}")

    def _wait(self, calls: list[Future[Any]], doing: str) -> list[Any]:
        limit = self._settings.reward_timeout
        deadline = time.monotonic() + (max(limit, 300) if doing == "loading" else limit)
        while True:
            done, waiting = futures.wait(calls, 0.1, futures.FIRST_EXCEPTION)
            results = [call.result() for call in calls if call in done]
            if not waiting:
                return results
            self._watch()
            if time.monotonic() > deadline:
                late = next(spec for spec, call in zip(self._specs, calls, strict=False) if call in waiting)
                raise RunError(
                    f"the reward {late} was still {doing} after {limit:g} s. If it is slow, raise `reward_timeout`."
                )


def _keywords(columns: set[str], examples: list[Example], texts: list[str], ids: list[list[int]]) -> Keywords:
    names = sorted(columns.union(*(example.columns for example in examples)))
    return {name: [example.columns.get(name) for example in examples] for name in names} | {
        "prompts": [example.prompt for example in examples],
        "completions": [
            text if isinstance(example.prompt, str) else [{"role": "assistant", "content": text}]
            for example, text in zip(examples, texts, strict=True)
        ],
        "completion_ids": ids,
    }
