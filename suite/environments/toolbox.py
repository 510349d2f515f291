"""Running the calls and the environments of many episodes at once."""

import collections
import contextlib
import itertools
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

from suite.common.errors import ConfigError, RunError
from suite.config.sections import SamplingSettings
from suite.data.image_files import ImageFile
from suite.data.messages import ChatMessage, turn
from suite.environments import tools
from suite.environments.calls import Schema, ToolCall
from suite.environments.dialogue import tool_message
from suite.environments.observations import Content, defused
from suite.plugins.loading import check_spec
from suite.plugins.pool import CallFailed, PluginPool, PluginProcess

Outcome = Literal["ok", "raised", "malformed", "timeout", "fatal"]


@dataclass
class Observation:
    """What follows a turn of the model."""

    messages: list[ChatMessage] = field(default_factory=list)
    images: tuple[ImageFile, ...] = ()  # in the order of their marks in the messages
    failures: collections.Counter[Outcome] = field(default_factory=collections.Counter)
    reward: float = 0.0
    done: bool = False


def check_tools(settings: SamplingSettings) -> None:
    """What can be told without running the user's code."""
    for spec in settings.tools:
        check_spec("tools", spec)
    if settings.environment:
        check_spec("environment", settings.environment, "class")


def describe_tools(settings: SamplingSettings) -> list[Schema]:
    """Loading them, and the environment, also shows any mistake in their files."""
    with contextlib.closing(PluginProcess("tool", partial(tools.load_tools, *settings.tools), 300)) as process:
        try:
            if settings.environment:
                process.call(tools.load_environment, settings.environment)
            return process.call(tools.tool_schemas)
        except CallFailed as failure:
            problem = f"Loading `tools` or `environment` failed: {failure}."
            raise ConfigError(str(failure) if failure.outcome == "fatal" else problem) from None


class Toolbox:
    """A process runs one thing at a time. A call takes any that is idle; an environment stays in its own."""

    def __init__(self, settings: SamplingSettings, image_folder: Path) -> None:
        def pool(load: partial[None]) -> PluginPool:
            workers = range(settings.tool_workers)
            return PluginPool([PluginProcess("tool", load, settings.tool_timeout) for _ in workers])

        self._names = [spec.rpartition(":")[2] for spec in settings.tools]
        self._environment = settings.environment or ""
        self._tool_pool = pool(partial(tools.load_tools, *settings.tools))
        self._environment_pool = pool(partial(tools.load_environment, self._environment))
        self._image_folder = str(image_folder)
        self._numbers = itertools.count()

    def close(self) -> None:
        self._tool_pool.close()
        self._environment_pool.close()

    def call(self, calls: list[ToolCall], first_number: int) -> Future[Observation]:
        """One turn's calls run in the order in which they were written."""

        def run(process: PluginProcess) -> Observation:
            results = [self._call(process, call) for call in calls]
            reply = Observation(images=tuple(image for _, content in results for image in content.images))
            for number, (call, (outcome, content)) in enumerate(zip(calls, results, strict=True), first_number):
                text = defused(content.text) if reply.images and not content.images else content.text
                if outcome != "ok":
                    reply.failures[outcome] += 1
                    text = f"Error: the call is malformed: {text}" if outcome == "malformed" else f"Error: {text}"
                reply.messages.append(tool_message(call, number, text))
            return reply

        return self._tool_pool.submit(run)

    def reset(self, row: dict[str, Any], source: str) -> tuple[int, Future[Content]]:
        """A new environment's number, and its first observation."""
        number = next(self._numbers)

        def run(process: PluginProcess) -> Content:
            try:
                return Content.received(
                    process.call(tools.reset_environment, self._environment, number, row, self._image_folder)
                )
            except CallFailed as failure:
                problem = f"the environment {self._environment} cannot start on the row {source}:\n{failure}"
                if failure.outcome == "timeout":
                    problem += ". If it is slow, raise `tool_timeout`."
                raise RunError(problem) from None

        return number, self._environment_pool.submit(run, home=number)

    def step(self, number: int, action: str, source: str) -> Future[Observation]:
        def run(process: PluginProcess) -> Observation:
            try:
                result = process.call(tools.step_environment, number, action, self._image_folder)
            except CallFailed as failure:
                if failure.outcome == "fatal":
                    problem = f"the environment {self._environment} failed on the row {source}: {failure}"
                    raise RunError(problem) from None
                return Observation([turn("user", f"Error: {failure}")], failures=collections.Counter([failure.outcome]))
            if result is None:
                return Observation(failures=collections.Counter(["raised"]), done=True)
            observation, reward, done = result
            text, images = Content.received(observation)
            return Observation([turn("user", text)], images, reward=reward, done=done)

        return self._environment_pool.submit(run, home=number)

    def release(self, number: int) -> Future[None]:
        def run(process: PluginProcess) -> None:
            with contextlib.suppress(CallFailed):  # its episode is over
                process.call(tools.close_environment, number)

        return self._environment_pool.submit(run, home=number)

    def _call(self, process: PluginProcess, call: ToolCall) -> tuple[Outcome, Content]:
        if call.problem:
            return "malformed", Content(call.problem)
        if call.name not in self._names:
            return "malformed", Content(f"there is no tool {call.name[:64]!r}. The tools are: {', '.join(self._names)}")
        try:
            outcome, content = process.call(tools.call_tool, call.name, call.arguments, self._image_folder)
        except CallFailed as failure:
            return failure.outcome, Content(str(failure))
        return outcome, Content.received(content)
