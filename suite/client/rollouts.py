"""The episodes that sampling gives. Sampled token ids reach the trainer unchanged."""

import collections
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from suite.batch.groups import Array, Branch, Example, Group, Image, branches
from suite.data.messages import ChatMessage
from suite.environments.toolbox import Outcome
from suite.rpc.messages import Completion


@dataclass(eq=False)
class Episode:
    """All that follows a prompt in one attempt: the model's turns, and any replies between them."""

    tokens: Array = field(default_factory=lambda: np.zeros(0, np.int32))
    sampled: Array = field(default_factory=lambda: np.zeros(0, bool))  # for each token
    logprobs: Array = field(default_factory=lambda: np.zeros(0, np.float32))  # of the sampled ones
    experts: Array | None = None  # for all tokens but the last
    truncated: bool = False
    text: str = ""

    # With tools or an environment:
    prompt: list[ChatMessage] | None = None  # the row's, with the environment's first words
    messages: list[ChatMessage] = field(default_factory=list)
    images: tuple[Image, ...] = ()  # those that it was shown after the row's
    turns: int = 0
    calls: int = 0
    failures: collections.Counter[Outcome] = field(default_factory=collections.Counter)
    out_of_turns: bool = False
    reward: float = 0.0  # the environment's

    def add_observation(self, tokens: list[int]) -> None:
        self._extend(np.array(tokens, np.int32), sampled=False)

    def add_action(self, completion: Completion, read_experts: Array | None) -> None:
        """`read_experts` is the routing of the tokens so far. Each token keeps that of its first pass."""
        if read_experts is not None and completion.experts is not None:
            known = read_experts[:0] if self.experts is None else self.experts
            self.experts = np.concatenate([known, read_experts[len(known) :], completion.experts])
        self._extend(completion.tokens, sampled=True)
        self.logprobs = np.concatenate([self.logprobs, completion.logprobs])
        self.truncated = completion.truncated
        self.turns += 1

    def _extend(self, tokens: Array, sampled: bool) -> None:
        self.tokens = np.concatenate([self.tokens, tokens])
        self.sampled = np.concatenate([self.sampled, np.full(len(tokens), sampled)])


@dataclass(eq=False)
class Rollout:
    """One prompt's episodes."""

    example: Example
    prefix: Array  # the tokens that they all start from
    episodes: list[Episode]
    prefix_experts: Array | None = None

    @property
    def images(self) -> tuple[Image, ...]:
        return (*self.example.group.images, *(image for episode in self.episodes for image in episode.images))

    def group(self, trained: Iterable[bool] | None = None) -> Group:
        """`trained` can leave episodes out of the loss."""
        flags = [True] * len(self.episodes) if trained is None else trained
        tails = [
            Branch(each.tokens, each.sampled & flag, each.experts)
            for each, flag in zip(self.episodes, flags, strict=True)
        ]
        return Group(self.prefix, tails, self.prefix_experts, images=self.images)


def episodes(rollouts: Iterable[Rollout]) -> list[Episode]:
    return [episode for rollout in rollouts for episode in rollout.episodes]


def sampled_logprobs(rollouts: list[Rollout], groups: list[Group]) -> list[Array]:
    """The sampler's log-probabilities of the tokens that `groups` score."""
    pairs = zip(episodes(rollouts), branches(groups), strict=True)
    return [episode.logprobs[branch.scored[episode.sampled]] for episode, branch in pairs]
