"""What the user's tools, environments and agent offer, found by loading them in a process of their own."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from suite.batch.groups import Example
from suite.common.errors import ConfigError
from suite.config.sampling import SamplingSettings
from suite.environments import agent, instances, tools
from suite.environments.calls import Schema
from suite.plugins.loading import check_spec
from suite.plugins.process import CallFailed, PluginProcess


class EnvironmentKind(NamedTuple):
    spec: str
    tools: list[Schema]
    has_step: bool
    is_async: bool


@dataclass(frozen=True)
class Toolkit:
    tools: list[Schema] = field(default_factory=list)  # that every episode has
    async_tools: frozenset[str] = frozenset()
    environments: dict[str, EnvironmentKind] = field(default_factory=dict)  # by name; a single one has the empty one

    def tools_of(self, environment: str) -> list[Schema]:
        """An episode's in that environment, or in none."""
        return self.tools + (self.environments[environment].tools if environment in self.environments else [])

    def environment_of(self, example: Example) -> str:
        if not self.environments or "" in self.environments:
            return ""
        name = example.columns.get("environment")
        if str(name).strip() not in self.environments:
            found = "no `environment`" if name is None else f"the environment {name!r}"
            raise ConfigError(f"the row {example.source} has {found}. Give it one of {', '.join(self.environments)}.")
        return str(name).strip()


def check_tools(settings: SamplingSettings) -> None:
    """What can be told without running the user's code."""
    for spec in settings.tools:
        check_spec("tools", spec)
    for spec in settings.environments.values():
        check_spec("environment", spec, "class")
    if settings.agent:
        check_spec("agent", settings.agent)


def describe_tools(settings: SamplingSettings) -> Toolkit:
    """Loading them also shows any mistake in their files."""
    if not (settings.tools or settings.environment):
        return Toolkit()
    with _loading("`tools` or `environment`", partial(tools.load_tools, *settings.tools)) as process:
        schemas, are_async = process.call(tools.describe_tools)
        specs = settings.environments.items()
        kinds = {
            name: EnvironmentKind(spec, *process.call(instances.describe_environment, spec)) for name, spec in specs
        }
    toolkit = Toolkit(schemas, frozenset(are_async), kinds)
    for name, kind in kinds.items():
        if twice := tool_names(schemas) & tool_names(kind.tools):
            raise ConfigError(f"`tools` and {kind.spec} both have a {min(twice)}, and calls go by name. Rename one.")
        if not (kind.has_step or toolkit.tools_of(name)):
            raise ConfigError(f"`environment`: {kind.spec} has no `step` and no public method to be a tool. Add one.")
    return toolkit


def check_agent(spec: str, columns: Iterable[str]) -> None:
    with _loading("`agent`", partial(agent.prepare_agent, spec)) as process:
        process.call(agent.check_keywords, spec, sorted(columns))


def tool_names(schemas: list[Schema]) -> set[str]:
    return {schema["function"]["name"] for schema in schemas}


@contextlib.contextmanager
def _loading(keys: str, load: partial[None]) -> Iterator[PluginProcess]:
    with contextlib.closing(PluginProcess("tool", load, 300)) as process:
        try:
            yield process
        except CallFailed as failure:
            raise ConfigError(
                str(failure) if failure.outcome == "fatal" else f"Loading {keys} failed: {failure}."
            ) from None
