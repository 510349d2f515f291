"""The episodes that sampling gives. Sampled token ids reach the trainer unchanged."""

import collections
import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from suite.batch.groups import Array, Branch, Example, Group, Image, branches
from suite.client.jobs import Job
from suite.data.messages import ChatMessage
from suite.environments.toolbox import Outcome


@dataclass(eq=False)
class Episode:
    """One attempt at a prompt: the model's turns, and any replies between them.

    While it is played, its tokens begin with the prompt. In a Rollout they follow the prefix.
    """

    tokens: Array = field(default_factory=lambda: np.zeros(0, np.int32))
    sampled: Array = field(default_factory=lambda: np.zeros(0, bool))  # for each token
    logprobs: Array = field(default_factory=lambda: np.zeros(0, np.float32))  # of the sampled ones
    versions: Array = field(default_factory=lambda: np.zeros(0, np.int32))  # of the weights that drew those
    experts: Array | None = None  # for all tokens but the last
    forks: tuple[tuple[int, int], ...] = ()  # as in a Branch
    truncated: bool = False
    text: str = ""
    failure: str | None = None  # why it is left out

    # With tools, an environment or an agent:
    prompt: list[ChatMessage] | None = None  # the row's with the environment's first words, or the agent's
    messages: list[ChatMessage] = field(default_factory=list)
    branches: list[list[ChatMessage]] = field(default_factory=list)  # all the messages of each, if there are several
    tools: list[dict[str, Any]] = field(default_factory=list)  # the agent's
    images: tuple[Image, ...] = ()  # those that it was shown after the row's; for an agent, all
    turns: int = 0
    calls: int = 0
    failures: collections.Counter[Outcome] = field(default_factory=collections.Counter)
    out_of_turns: bool = False
    reward: float | None = None  # the environment's, or the agent's
    attributes: dict[str, Any] = field(default_factory=dict)  # the environment's, in the end

    def add_observation(self, tokens: Sequence[int] | Array) -> None:
        self._extend(np.array(tokens, np.int32), sampled=False)

    def add_action(self, job: Job) -> None:
        """The tokens so far were its prompt. Each keeps the routing of its first pass."""
        completion, read = job.completion, job.prompt_experts
        if read is not None and completion.experts is not None:
            known = read[:0] if self.experts is None else self.experts
            self.experts = np.concatenate([known, read[len(known) - len(self.tokens) :], completion.experts])
        self._extend(completion.tokens, sampled=True)
        self.logprobs = np.concatenate([self.logprobs, completion.logprobs])
        self.versions = np.concatenate([self.versions, job.versions])
        self.truncated = completion.truncated
        self.turns += 1

    def disown(self) -> None:
        """Keep the tokens so far only as context."""
        self.sampled, self.turns = np.zeros_like(self.sampled), 0
        self.logprobs, self.versions = self.logprobs[:0], self.versions[:0]

    @property
    def context(self) -> int:
        """How many tokens come before the first that is sampled, and before any fork."""
        return min([int(self.sampled.argmax()), *(parent + 1 for _, parent in self.forks)])

    def _extend(self, tokens: Array, sampled: bool) -> None:
        self.tokens = np.concatenate([self.tokens, tokens])
        self.sampled = np.concatenate([self.sampled, np.full(len(tokens), sampled)])


def merged(sequences: list[Episode], main: Episode | None) -> Episode:
    """One tree of an episode's branches, in which what they have in common stands once. The rest is as in `main`."""
    if not main or len(sequences) == 1:
        return main or Episode()
    tree = copy.copy(main)
    paths: list[Array] = []  # of each sequence: the places of its tokens in the tree
    owns: list[slice] = []
    forks, size = [], 0
    for sequence in sequences:
        shared = [common_length(earlier.tokens, sequence.tokens) for earlier in sequences[: len(paths)]]
        start = min(max(shared, default=0), sequence.context - 1)  # a fork's first token is not scored
        before = paths[int(np.argmax(shared))][:start] if start else np.zeros(0, np.int64)
        forks += [(size, int(before[-1]) if start else -1)] if paths else []
        paths.append(np.concatenate([before, size + np.arange(len(sequence.tokens) - start)]))
        owns.append(slice(start, None))
        size += len(sequence.tokens) - start

    pairs = list(zip(sequences, owns, strict=True))
    tree.tokens = np.concatenate([each.tokens[own] for each, own in pairs])
    tree.sampled = np.concatenate([each.sampled[own] for each, own in pairs])
    tree.logprobs = np.concatenate([each.logprobs for each in sequences])
    tree.versions = np.concatenate([each.versions for each in sequences])
    if tree.experts is not None:  # the last token of each branch but the last is computed too
        routings = [
            np.concatenate([each.experts, each.experts[-1:]])[own] for each, own in pairs if each.experts is not None
        ]
        tree.experts = np.concatenate(routings)[:-1]
    tree.forks = tuple(forks)
    tree.branches = [[*(each.prompt or ()), *each.messages] for each in sequences]
    tree.images = tuple(dict.fromkeys(image for each in sequences for image in each.images))
    tree.turns = sum(each.turns for each in sequences)
    return tree


@dataclass(eq=False)
class Rollout:
    """One prompt's episodes."""

    example: Example
    prefix: Array  # the tokens that they all start from
    episodes: list[Episode]
    prefix_experts: Array | None = None

    @classmethod
    def of(cls, example: Example, episodes: list[Episode]) -> Self:
        """Take their common start off the episodes. One that is left out gets a single token, which is not trained."""
        played = [episode for episode in episodes if not episode.failure]
        prefix, routing = example.group.prefix, None
        if played:
            first = played[0]
            shared = min(min(each.context, common_length(first.tokens, each.tokens)) for each in played)
            prefix, routing = first.tokens[:shared], None if first.experts is None else first.experts[:shared]
        for episode in played:
            episode.tokens, episode.sampled = episode.tokens[len(prefix) :], episode.sampled[len(prefix) :]
            episode.experts = None if episode.experts is None else episode.experts[len(prefix) :]
            episode.forks = tuple((start - len(prefix), parent - len(prefix)) for start, parent in episode.forks)
        for episode in (episode for episode in episodes if episode.failure):
            episode.add_observation([0])
            episode.experts = None if routing is None else routing[:0]
        return cls(example, prefix, episodes, routing)

    @property
    def images(self) -> tuple[Image, ...]:
        return (*self.example.group.images, *(image for episode in self.episodes for image in episode.images))

    def group(self, trained: Iterable[bool] | None = None) -> Group:
        """`trained` can leave episodes out of the loss."""
        flags = [True] * len(self.episodes) if trained is None else trained
        tails = [
            Branch(each.tokens, each.sampled & flag, each.experts, each.forks)
            for each, flag in zip(self.episodes, flags, strict=True)
        ]
        return Group(self.prefix, tails, self.prefix_experts, images=self.images)


def common_length(one: Array, other: Array) -> int:
    size = min(len(one), len(other))
    return int(np.append(one[:size] != other[:size], True).argmax())


def episodes(rollouts: Iterable[Rollout]) -> list[Episode]:
    return [episode for rollout in rollouts for episode in rollout.episodes]


def of_scored_tokens(rollouts: list[Rollout], groups: list[Group], name: str) -> list[Array]:
    """The episodes' `logprobs` or `versions`, for the tokens that `groups` score."""
    pairs = zip(episodes(rollouts), branches(groups), strict=True)
    return [getattr(episode, name)[branch.scored[episode.sampled]] for episode, branch in pairs]
