"""Sampling a batch of prompts and scoring it, for training and validation alike."""

import re
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from suite.batch.groups import Array, Example
from suite.client.episode_runner import EpisodeRunner, RolloutConfig
from suite.client.replicas import Replicas
from suite.client.reward_model import RewardModel
from suite.client.rollouts import Rollout, episodes
from suite.common.metrics import Metrics
from suite.common.phases import phase
from suite.config.validation import ValidationSettings
from suite.rewards.scoring import Attempt, Rewards


@dataclass
class Generation:
    """A batch's episodes."""

    rollouts: list[Rollout]
    metrics: Metrics
    rewards: Array  # [prompts, completions]; NaN where there is none
    passed: Array | None = None  # likewise: 1 or 0
    by_name: dict[str, Array] = field(default_factory=dict)  # likewise: each reward, before its weight
    scored: bool = False


@dataclass(frozen=True)
class Sampling:
    config: RolloutConfig
    replicas: dict[str, Replicas]  # by model
    reward_functions: Rewards | None
    reward_model: RewardModel | None
    system: str | None  # the prompt for rows that have none
    validation: ValidationSettings
    total_steps: int

    def for_validation(self) -> Self:
        config, temperature = self.config, self.validation.eval_temperature
        config = replace(config, samples=self.validation.eval_num_generations or config.samples)
        if temperature is not None:  # the likeliest tokens are scored at temperature 1
            settings = config.settings.model_copy(update={"temperature": temperature or 1.0})
            config = replace(config, settings=settings, temperature=temperature)
        reward_model = self.reward_model and replace(self.reward_model, samples=config.samples)
        return replace(self, config=config, reward_model=reward_model)

    def generate(self, model: str, examples: list[Example], version: int, stream: tuple[int, ...]) -> Generation:
        """`version` is that of the policy's weights, and `stream` picks the random numbers."""
        rollouts, metrics = EpisodeRunner(self.config, self.replicas[model], examples, stream).run(version)
        return Generation(rollouts, metrics, rewards=np.full((len(rollouts), self.config.samples), np.nan))

    def score(self, generation: Generation, *, steps_done: int, training: bool) -> Generation:
        """Give it its rewards, unless it has them."""
        assert self.reward_functions
        if generation.scored:
            return generation
        attempts = [
            Attempt(
                example=rollout.example,
                answer=episode.messages or episode.text,
                ids=episode.tokens[episode.sampled].tolist(),
                images=(*rollout.example.group.images, *episode.images),
                opens_reasoning=bool(self.opened_reasoning(rollout)),
            )
            for rollout in generation.rollouts
            for episode in rollout.episodes
        ]
        state = {"global_step": steps_done, "max_steps": self.total_steps, "training": training}
        others = {}
        with phase("reward"):
            if self.config.settings.environment:
                others["environment"] = [episode.reward for episode in episodes(generation.rollouts)]
            if self.reward_model:
                examples, answers = [each.example for each in attempts], [each.answer for each in attempts]
                others["reward_model"] = self.reward_model(examples, answers).tolist()
            scores = self.reward_functions.score(attempts, others, state, self.config.check)
        shape = generation.rewards.shape
        return Generation(
            rollouts=generation.rollouts,
            metrics=scores.metrics | generation.metrics,
            rewards=scores.total.reshape(shape),
            passed=None if scores.passed is None else scores.passed.reshape(shape),
            by_name={name: values.reshape(shape) for name, values in scores.by_name.items()},
            scored=True,
        )

    def opened_reasoning(self, rollout: Rollout) -> str:
        """The <think> with which the chat template ends the prompt, or nothing."""
        ending = self.config.tokenizer.spell(rollout.example.group.prefix[-8:].tolist())
        found = re.search(r"<think>\s*\Z", ending)
        return found[0] if found else ""
