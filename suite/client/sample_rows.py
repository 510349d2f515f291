"""Samples as rows of a JSON Lines file."""

import math
from collections.abc import Iterator

from suite.client.episodes import Episode, Rollout
from suite.client.sampling import Generation, Sampling
from suite.common.json_log import LogRow
from suite.data.messages import ChatMessage, as_messages, turn


def brief_rows(generation: Generation, prompts: slice) -> Iterator[LogRow]:
    """What training logs."""
    for rollout, rewards in zip(generation.rollouts[prompts], generation.rewards[prompts].tolist(), strict=True):
        for episode, reward in zip(rollout.episodes, rewards, strict=True):
            row: LogRow = {"prompt": rollout.example.prompt, "completion": episode.text, "reward": _number(reward)}
            if episode.messages:
                row["messages"] = episode.messages
            yield row | _further(rollout, episode)


def whole_rows(generation: Generation, sampling: Sampling) -> Iterator[LogRow]:
    """What validation and `generate` save. Each is a row for SFT."""
    toolkit = sampling.config.toolbox.toolkit
    for index, rollout in enumerate(generation.rollouts):
        tools = toolkit.tools_of(toolkit.environment_of(rollout.example))
        for sample, episode in enumerate(rollout.episodes):
            passed = None if generation.passed is None else _number(generation.passed[index, sample])
            row = rollout.example.columns | {
                "prompt": rollout.example.prompt,
                "completion": episode.text,
                "completion_ids": episode.tokens[episode.sampled].tolist(),
                "truncated": bool(episode.truncated),
                "reward": _number(generation.rewards[index, sample]) if generation.by_name else None,
                "rewards": {name: _number(values[index, sample]) for name, values in generation.by_name.items()},
                "passed": None if passed is None else bool(passed),
                "messages": _conversation(rollout, episode, sampling),
            }
            if tools or episode.tools:
                row["tools"] = tools or episode.tools
            yield row | _further(rollout, episode)


def _conversation(rollout: Rollout, episode: Episode, sampling: Sampling) -> list[ChatMessage]:
    system = None if sampling.config.settings.agent else sampling.config.system  # an agent sends its own
    messages = as_messages(episode.prompt or rollout.example.prompt, system)
    first, *rest = episode.messages or [turn("assistant", episode.text)]
    opening = sampling.opened_reasoning(rollout)
    if opening and not first.get("reasoning_content") and not first["content"].lstrip().startswith("<think>"):
        first = first | {"content": opening + first["content"]}
    return [*messages, first, *rest]


def _further(rollout: Rollout, episode: Episode) -> LogRow:
    """The fields that only some episodes have."""
    paths = [image.path for image in (*rollout.example.group.images, *episode.images)]
    fields = {"images": paths, "branches": episode.branches, "failure": episode.failure}
    return {name: value for name, value in fields.items() if value}


def _number(value: float) -> float | None:
    return None if math.isnan(value) else float(value)
