"""Running reward functions in their processes: side by side, again after a failure, and within a time limit."""

import itertools
import logging
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from suite.common import debugger
from suite.common.errors import ConfigError, RunError
from suite.common.secrets import redact
from suite.config.rewards import RewardSettings
from suite.plugins.loading import awaited
from suite.plugins.process import CallFailed, PluginProcess, ProcessDied
from suite.rewards.builtin import Options
from suite.rewards.functions import Keywords, RewardResult, call_reward, check_keywords, is_async, load_rewards

log = logging.getLogger(__name__)

_LONGEST_PAUSE_SECONDS = 60


@dataclass(frozen=True)
class RewardCall:
    """One function on some completions."""

    spec: str
    home: int  # calls with the same home share a process
    keywords: Keywords
    sources: list[str]  # each completion's row
    shared: dict[str, Any]  # the keywords that are one object for all of them

    def select(self, indices: Sequence[int]) -> Self:
        keywords = {name: [values[index] for index in indices] for name, values in self.keywords.items()}
        return replace(self, keywords=keywords, sources=[self.sources[index] for index in indices])


class _Failure(Exception):
    """A function raised or its process died, which may not happen again."""

    def __init__(self, spec: str, verb: str, cause: str) -> None:
        super().__init__(redact(cause).splitlines()[-1].strip())
        self._spec, self._verb, self._cause = spec, verb, cause

    def on(self, place: str) -> str:
        return f"the reward {self._spec} {self._verb} on {place}:{self._cause}"


class RewardCaller:
    def __init__(self, settings: RewardSettings, options: Options) -> None:
        self._settings, self._options = settings, options
        specs, count = settings.reward_funcs, settings.processes
        shares = [specs if settings.split_rewards else specs[home::count] for home in range(count)]
        self._processes = [PluginProcess("reward", partial(load_rewards, *share)) for share in shares]
        self._in_turn = [ThreadPoolExecutor(1) for _ in shares]  # so that a crash is blamed on the right function
        self._side_by_side = ThreadPoolExecutor(max(1, len(specs) * count))
        self._async: set[str] = set()
        self._failure = ""  # what to report if the time runs out while a failure is looked into

    def start(self, watch: Callable[[], None]) -> None:
        specs, count = self._settings.reward_funcs, self._settings.processes
        if not count:
            load_rewards(*specs)
            return
        homes = range(max(count, len(specs)))
        pairs = zip(homes, itertools.cycle(specs))
        loading = {self._process(home).submit(is_async, spec): spec for home, spec in pairs}
        found = self._wait(loading, "loading", max(self._settings.reward_timeout, 300), watch)
        self._async = {spec for spec, flag in zip(loading.values(), found, strict=True) if flag}

    def close(self) -> None:
        for process in self._processes:
            process.close()
        for threads in (self._side_by_side, *self._in_turn):
            threads.shutdown(wait=False, cancel_futures=True)

    def check_keywords(self, columns: Iterable[str]) -> None:
        for home, spec in enumerate(self._settings.reward_funcs):
            arguments = (spec, sorted(columns))
            if not self._settings.processes:
                check_keywords(*arguments)
                continue
            try:
                self._process(home).call(check_keywords, *arguments)
            except CallFailed as refusal:
                raise ConfigError(str(refusal)) from None

    def call(self, calls: Sequence[RewardCall], watch: Callable[[], None]) -> list[RewardResult]:
        """`watch` is called meanwhile, and raises if the run has failed elsewhere."""
        if not self._settings.processes:
            return [self._insist(call, None) for call in calls]
        self._failure = ""
        running = {self._submit(call): call.spec for call in calls}
        rows = list(dict.fromkeys(source for call in calls for source in call.sources))
        return self._wait(running, f"scoring the rows {', '.join(rows[:4])}", self._settings.reward_timeout, watch)

    def _process(self, home: int) -> PluginProcess:
        return self._processes[home % len(self._processes)]

    def _submit(self, call: RewardCall) -> Future[RewardResult]:
        threads = self._side_by_side if call.spec in self._async else self._in_turn[call.home % len(self._in_turn)]
        return threads.submit(self._insist, call, self._process(call.home))

    def _insist(self, call: RewardCall, process: PluginProcess | None) -> RewardResult:
        retries = 0
        while True:
            try:
                result = self._attempt(call, process)
            except _Failure as failure:
                self._failure = on_batch = failure.on(f"the batch that starts with {call.sources[0]}")
                if retries == self._settings.reward_retries:
                    raise RunError(self._failure_on_a_row(call, process) or on_batch) from None
                pause = min(4**retries, _LONGEST_PAUSE_SECONDS)
                log.warning("Warning: the reward %s failed: %r. Trying again in %d s.", call.spec, str(failure), pause)
                time.sleep(pause)
                retries += 1
            else:
                if retries:
                    self._failure = ""
                return result

    def _attempt(self, call: RewardCall, process: PluginProcess | None) -> RewardResult:
        arguments = (call.spec, call.keywords, call.sources, self._options, call.shared)
        try:
            result = RewardResult(
                *(process.call(call_reward, *arguments) if process else awaited(call_reward(*arguments)))
            )
        except ProcessDied as death:
            raise _Failure(call.spec, "failed", f" {death}.") from None
        if result.trace:
            raise _Failure(call.spec, "raised an error", f"\n{result.trace}")
        return result

    def _failure_on_a_row(self, call: RewardCall, process: PluginProcess | None) -> str | None:
        """Call the function with each completion alone."""
        for index, source in enumerate(call.sources):
            try:
                self._attempt(call.select([index]), process)
            except _Failure as failure:
                return failure.on(f"the row {source}")
            except RunError:
                continue  # it may need a whole group
        return None

    def _wait(self, calls: dict[Future[Any], str], doing: str, limit: float, watch: Callable[[], None]) -> list[Any]:
        """`calls` has each one's spec."""
        deadline = debugger.clock() + limit
        while True:
            done, waiting = futures.wait(calls, 0.1, futures.FIRST_EXCEPTION)
            results = [call.result() for call in calls if call in done]
            if not waiting:
                return results
            watch()
            if debugger.clock() > deadline:
                late = next(spec for call, spec in calls.items() if call in waiting)
                problem = f"the reward {late} was still {doing} after {limit:g} s"
                raise RunError(self._failure or f"{problem}. If it is slow, raise `reward_timeout`.")
