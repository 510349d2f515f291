"""Sampling a batch of prompts and scoring it, for training and validation alike."""

from dataclasses import dataclass

import numpy as np

from suite.batch.groups import Array, Example
from suite.client.episode_runner import EpisodeRunner, RolloutConfig
from suite.client.replicas import Replicas
from suite.client.reward_model import RewardModel
from suite.client.rollouts import Rollout, episodes
from suite.common.metrics import Metrics
from suite.common.phases import phase
from suite.rewards.scoring import Rewards


@dataclass
class Generation:
    """A batch's episodes."""

    rollouts: list[Rollout]
    metrics: Metrics
    rewards: Array  # [prompts, completions]; NaN where there is none
    passed: Array | None = None  # likewise: whether the first reward is above 0
    scored: bool = False


@dataclass(frozen=True)
class Sampling:
    config: RolloutConfig
    replicas: dict[str, Replicas]  # by model
    reward_functions: Rewards | None
    reward_model: RewardModel | None

    def generate(self, model: str, examples: list[Example], version: int, stream: tuple[int, ...]) -> Generation:
        """`version` is that of the policy's weights, and `stream` picks the random numbers."""
        rollouts, metrics = EpisodeRunner(self.config, self.replicas[model], examples, stream).run(version)
        return Generation(rollouts, metrics, rewards=np.full((len(rollouts), self.config.samples), np.nan))

    def score(self, generation: Generation) -> Generation:
        """Give it its rewards, unless it has them."""
        assert self.reward_functions
        if generation.scored:
            return generation
        played = episodes(generation.rollouts)
        examples = [rollout.example for rollout in generation.rollouts for _ in rollout.episodes]
        answers = [episode.messages or episode.text for episode in played]
        ids = [episode.tokens[episode.sampled].tolist() for episode in played]
        others = {}
        with phase("reward"):
            if self.config.settings.environment:
                others["environment"] = [episode.reward for episode in played]
            if self.reward_model:
                others["reward_model"] = self.reward_model(examples, answers).tolist()
            scores = self.reward_functions.score(examples, answers, ids, others, self.config.check)
        shape = generation.rewards.shape
        passed = None if scores.first is None else scores.first.reshape(shape) > 0
        metrics = scores.metrics | generation.metrics
        return Generation(generation.rollouts, metrics, scores.total.reshape(shape), passed, scored=True)
