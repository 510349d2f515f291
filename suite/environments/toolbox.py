"""Running the tools, the environments and the agents of many episodes at once, from an event loop."""

import asyncio
import collections
import contextlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

from suite.common.errors import RunError
from suite.config.sampling import SamplingSettings
from suite.data.image_files import ImageFile
from suite.data.messages import ChatMessage, turn
from suite.environments import agent, instances, tools
from suite.environments.calls import ToolCall
from suite.environments.dialogue import tool_message
from suite.environments.observations import Content, defused
from suite.environments.toolkit import EnvironmentKind, Toolkit, tool_names
from suite.plugins.pool import PluginPool, call_in
from suite.plugins.process import CallFailed, PluginProcess

Outcome = Literal["ok", "raised", "malformed", "timeout", "fatal"]


class EpisodeFailed(Exception):
    """The episode is left out, and the run goes on."""


@dataclass
class Observation:
    """What follows a turn of the model."""

    messages: list[ChatMessage] = field(default_factory=list)
    images: tuple[ImageFile, ...] = ()  # in the order of their marks in the messages
    failures: collections.Counter[Outcome] = field(default_factory=collections.Counter)
    reward: float = 0.0
    done: bool = False


@dataclass(frozen=True)
class Environment:
    """One episode's instance, in its process."""

    kind: EnvironmentKind
    process: PluginProcess
    number: int
    source: str  # its row


class Toolbox:
    def __init__(self, settings: SamplingSettings, toolkit: Toolkit, image_folder: Path) -> None:
        self._settings, self.toolkit, self._image_folder = settings, toolkit, str(image_folder)
        self._pools: list[PluginPool] = []
        self._numbers = itertools.count()

        def pool(name: str, load: partial[None], timeout: float, retires: bool = False) -> PluginPool:
            self._pools.append(PluginPool(name, load, settings.tool_workers, timeout, retires))
            return self._pools[-1]

        with_tools = "tool", partial(tools.load_tools, *settings.tools), settings.tool_timeout
        self._plain_tools, self._async_tools = pool(*with_tools), pool(*with_tools)
        with_environments = partial(instances.load_environments, *settings.environments.values())
        self._environments = pool("tool", with_environments, settings.tool_timeout)
        with_agent = "agent", partial(agent.prepare_agent, settings.agent or ""), settings.agent_timeout
        self._agents, self._lone_agents = pool(*with_agent, retires=True), pool(*with_agent, retires=True)

    def close(self) -> None:
        for pool in self._pools:
            pool.close()

    async def call(
        self, calls: list[ToolCall], first_number: int, environment: Environment | None = None
    ) -> Observation:
        """One turn's calls run in the order in which they were written."""
        results = [await self._call(call, environment) for call in calls]
        reply = Observation(images=tuple(image for result in results if result for image in result[1].images))
        for number, (call, result) in enumerate(zip(calls, results, strict=True), first_number):
            if result is None:
                return _lost()
            outcome, content = result
            text = defused(content.text) if reply.images and not content.images else content.text
            if outcome != "ok":
                reply.failures[outcome] += 1
                text = f"Error: the call is malformed: {text}" if outcome == "malformed" else f"Error: {text}"
            reply.messages.append(tool_message(call, number, text))
        return reply

    async def reset(self, name: str, row: dict[str, Any], source: str) -> tuple[Environment, Content]:
        """A new environment, to `release`, and its first observation."""
        kind = self.toolkit.environments[name]
        for attempt in itertools.count():
            environment = Environment(kind, self._environments.enter(kind.is_async), next(self._numbers), source)
            try:
                arguments = kind.spec, environment.number, row, self._image_folder
                return environment, Content.received(await call_in(environment.process, instances.reset, *arguments))
            except CallFailed as failure:
                await self.release(environment)
                if attempt == self._settings.reset_retries:
                    advice = ". If it is slow, raise `tool_timeout`." if failure.outcome == "timeout" else ""
                    problem = f"the environment {kind.spec} cannot start on the row {source}"
                    raise EpisodeFailed(f"{problem}:\n{failure}{advice}") from None
            await asyncio.sleep(min(0.5 * 4**attempt, 30))
        raise AssertionError

    async def step(self, environment: Environment, action: str) -> Observation:
        try:
            result = await self._in(environment, instances.step, environment.number, action, self._image_folder)
        except CallFailed as failure:
            return Observation([turn("user", f"Error: {failure}")], failures=collections.Counter([failure.outcome]))
        if result is None:
            return _lost()
        observation, reward, done = result
        text, images = Content.received(observation)
        return Observation([turn("user", text)], images, reward=reward, done=done)

    async def outcome(self, environment: Environment) -> tuple[float | None, dict[str, Any]]:
        """Its own reward for the episode that has ended, and its attributes."""
        try:
            result = await self._in(environment, instances.outcome, environment.number)
        except CallFailed as failure:
            problem = f"`get_reward` of {environment.kind.spec} failed on the row {environment.source}"
            raise EpisodeFailed(f"{problem}: {failure}") from None
        if result is None and not environment.kind.has_step:  # nothing is left to score the episode by
            problem = f"the environment {environment.kind.spec} was lost with its process"
            raise EpisodeFailed(f"{problem} on the row {environment.source}.")
        reward, attributes = result or (None, {})
        return reward, attributes

    async def release(self, environment: Environment) -> None:
        with contextlib.suppress(CallFailed):  # its episode is over
            await call_in(environment.process, instances.close, environment.number)
        self._environments.leave(environment.process)

    async def play_agent(
        self, keywords: dict[str, Any], images: list[Any], alone: bool
    ) -> tuple[float | None, str | None]:
        """Its reward, or its traceback. Raise CallFailed if it hangs, or its process dies."""
        arguments = self._settings.agent, keywords, images
        if alone:
            return await self._lone_agents.call_alone(agent.play, *arguments)
        return await self._agents.call_shared(agent.play, *arguments)

    async def _in(self, environment: Environment, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return await call_in(environment.process, function, *arguments)
        except CallFailed as failure:
            if failure.outcome != "fatal":
                raise
            problem = f"the environment {environment.kind.spec} failed on the row {environment.source}"
            raise RunError(f"{problem}: {failure}") from None

    async def _call(self, call: ToolCall, environment: Environment | None) -> tuple[Outcome, Content] | None:
        """None if the environment was lost with its process."""
        methods = environment.kind.tools if environment else []
        names = [schema["function"]["name"] for schema in (*self.toolkit.tools, *methods)]
        if call.problem:
            return "malformed", Content(call.problem)
        if call.name not in names:
            return "malformed", Content(f"there is no tool {call.name[:64]!r}. The tools are: {', '.join(names)}")
        arguments = call.name, call.arguments, self._image_folder
        try:
            if environment and call.name in tool_names(methods):
                place = environment.kind.spec, environment.number
                result = await call_in(environment.process, instances.call_method, *place, *arguments)
            elif call.name in self.toolkit.async_tools:
                result = await self._async_tools.call_shared(tools.call_tool, *arguments)
            else:
                result = await self._plain_tools.call_alone(tools.call_tool, *arguments)
        except CallFailed as failure:
            return failure.outcome, Content(str(failure))
        return result and (result[0], Content.received(result[1]))


def _lost() -> Observation:
    return Observation(failures=collections.Counter(["raised"]), done=True)
