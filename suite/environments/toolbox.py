"""Running the calls and the environments of many episodes at once."""

import collections
import contextlib
import itertools
import queue
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from suite.common.errors import ConfigError, RunError
from suite.config.sections import SamplingSettings
from suite.data.messages import ChatMessage, turn
from suite.environments.calls import Schema, ToolCall
from suite.environments.dialogue import tool_message
from suite.environments.process import Outcome, ToolProcess
from suite.rewards.plugins import check_reward


@dataclass
class Observation:
    """What follows a turn of the model."""

    messages: list[ChatMessage] = field(default_factory=list)
    failures: collections.Counter[Outcome] = field(default_factory=collections.Counter)
    reward: float = 0.0
    done: bool = False


def check_tools(settings: SamplingSettings | None) -> None:
    """What can be told without running the user's code."""
    for key, specs in {"tools": settings.tools, "environment": [settings.environment]}.items() if settings else ():
        for spec in filter(None, specs):
            try:
                check_reward(spec)
            except ConfigError as error:
                problem = str(error).replace("`reward_funcs`", f"`{key}`")
                raise ConfigError(
                    problem.replace("no function", "no class") if key == "environment" else problem
                ) from None


def describe_tools(settings: SamplingSettings) -> list[Schema]:
    """Loading them, and the environment, also shows any mistake in their files."""
    with contextlib.closing(ToolProcess(settings.tools, settings.environment, 60)) as process:
        outcome, schemas = process.ask("describe")
    if outcome != "ok":
        raise ConfigError(f"`tools` cannot be described to the model: {schemas}.")
    return schemas


class Toolbox:
    """A process runs one thing at a time. A call takes any that is idle; an environment stays in its own."""

    def __init__(self, settings: SamplingSettings) -> None:
        self._environment, count, timeout = settings.environment, settings.tool_workers, settings.tool_timeout
        self._names = [spec.rpartition(":")[2] for spec in settings.tools]
        self._callers = [ToolProcess(settings.tools, None, timeout) for _ in range(count)]
        self._idle: queue.LifoQueue[ToolProcess] = queue.LifoQueue()  # so that no more start than are needed
        for process in self._callers:
            self._idle.put(process)
        self._calling = ThreadPoolExecutor(count, "tools")
        self._hosts = [
            (ToolProcess((), settings.environment, timeout), ThreadPoolExecutor(1, "environment")) for _ in range(count)
        ]
        self._numbers = itertools.count()

    def close(self) -> None:
        for process in (*self._callers, *(process for process, _ in self._hosts)):
            process.close()
        for threads in (self._calling, *(thread for _, thread in self._hosts)):
            threads.shutdown(cancel_futures=True)

    def call(self, calls: list[ToolCall], first_number: int) -> Future[Observation]:
        """One turn's calls run in the order in which they were written."""

        def run() -> Observation:
            reply = Observation()
            for number, call in enumerate(calls, first_number):
                outcome, text = self._call(call)
                if outcome != "ok":
                    reply.failures[outcome] += 1
                    text = f"Error: the call is malformed: {text}" if outcome == "malformed" else f"Error: {text}"
                reply.messages.append(tool_message(call, number, text))
            return reply

        return self._calling.submit(run)

    def reset(self, row: dict[str, Any], source: str) -> tuple[int, Future[str]]:
        """A new environment's number, and its first observation."""
        process, thread = self._host(number := next(self._numbers))

        def run() -> str:
            outcome, text = process.ask("reset", number, row)
            if outcome != "ok":
                hint = ". If it is slow, raise `tool_timeout`." * (outcome == "timeout")
                raise RunError(f"the environment {self._environment} cannot start on the row {source}:\n{text}{hint}")
            return text

        return number, thread.submit(run)

    def step(self, number: int, action: str, source: str) -> Future[Observation]:
        process, thread = self._host(number)

        def run() -> Observation:
            outcome, result = process.ask("step", number, action)
            if outcome == "fatal":
                raise RunError(f"the environment {self._environment} failed on the row {source}: {result}")
            if outcome != "ok":
                return Observation([turn("user", f"Error: {result}")], collections.Counter([outcome]))
            if result is None:
                return Observation(failures=collections.Counter(["raised"]), done=True)
            observation, reward, done = result
            return Observation([turn("user", observation)], reward=reward, done=done)

        return thread.submit(run)

    def release(self, number: int) -> Future[Any]:
        process, thread = self._host(number)
        return thread.submit(process.ask, "close", number)

    def _host(self, number: int) -> tuple[ToolProcess, ThreadPoolExecutor]:
        return self._hosts[number % len(self._hosts)]

    def _call(self, call: ToolCall) -> tuple[Outcome, str]:
        if call.problem:
            return "malformed", call.problem
        if call.name not in self._names:
            return "malformed", f"there is no tool {call.name[:64]!r}. The tools are: {', '.join(self._names)}"
        process = self._idle.get()
        try:
            return process.ask("call", call.name, call.arguments)
        finally:
            self._idle.put(process)
