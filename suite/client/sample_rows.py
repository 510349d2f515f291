"""Samples as rows of a JSON Lines file."""

import math
from collections.abc import Iterator

from suite.client.rollouts import Episode, Rollout
from suite.client.sampling import Generation, Sampling
from suite.common.json_log import LogRow
from suite.data.messages import ChatMessage, turn


def brief_rows(generation: Generation, prompts: slice) -> Iterator[LogRow]:
    """What training logs."""
    for rollout, rewards in zip(generation.rollouts[prompts], generation.rewards[prompts].tolist(), strict=True):
        for episode, reward in zip(rollout.episodes, rewards, strict=True):
            row: LogRow = {"prompt": rollout.example.prompt, "completion": episode.text, "reward": _number(reward)}
            if episode.messages:
                row["messages"] = episode.messages
            yield row | _images(rollout, episode)


def whole_rows(generation: Generation, sampling: Sampling) -> Iterator[LogRow]:
    """What validation and `generate` save. Each is a row for SFT."""
    dialogue = sampling.config.dialogue
    for index, rollout in enumerate(generation.rollouts):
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
            if dialogue and dialogue.tools:
                row["tools"] = dialogue.tools
            yield row | _images(rollout, episode)


def _conversation(rollout: Rollout, episode: Episode, sampling: Sampling) -> list[ChatMessage]:
    prompt = episode.prompt or rollout.example.prompt or ""
    messages = [turn("user", prompt)] if isinstance(prompt, str) else prompt
    if sampling.system and messages[0]["role"] != "system":
        messages = [turn("system", sampling.system), *messages]
    first, *rest = episode.messages or [turn("assistant", episode.text)]
    opening = sampling.opened_reasoning(rollout)
    if opening and not first.get("reasoning_content") and not first["content"].lstrip().startswith("<think>"):
        first = first | {"content": opening + first["content"]}
    return [*messages, first, *rest]


def _images(rollout: Rollout, episode: Episode) -> LogRow:
    paths = [image.path for image in (*rollout.example.group.images, *episode.images)]
    return {"images": paths} if paths else {}


def _number(value: float) -> float | None:
    return None if math.isnan(value) else float(value)
