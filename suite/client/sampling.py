"""Sampling a batch of prompts and scoring it, for training and validation alike."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from suite.batch.groups import Array, Example
from suite.client.chat_model import ChatModel
from suite.client.episode_runner import GroupRunner, RolloutConfig, episode_metrics
from suite.client.episodes import Episode, Rollout, episodes
from suite.client.reward_model import RewardModel
from suite.common.event_loop import EventLoop
from suite.common.metrics import Metrics, combine
from suite.common.phases import phase
from suite.config.validation import ValidationSettings
from suite.data.tokenizer import Tokenizer
from suite.rewards.scoring import Attempt, Rewards

_POLL_SECONDS = 0.05


@dataclass
class Generation:
    """A batch's episodes."""

    rollouts: list[Rollout]
    metrics: Metrics
    rewards: Array  # [prompts, completions]; NaN where there is none
    passed: Array | None = None  # likewise: 1 or 0
    by_name: dict[str, Array] = field(default_factory=dict)  # likewise: each reward, before its weight
    scored: bool = False

    @classmethod
    def joined(cls, parts: Sequence["Generation"]) -> "Generation":
        """Of training batches, which need no `passed`."""
        return cls(
            rollouts=[rollout for part in parts for rollout in part.rollouts],
            metrics=combine(part.metrics for part in parts),
            rewards=np.concatenate([part.rewards for part in parts]),
            by_name={name: np.concatenate([part.by_name[name] for part in parts]) for name in parts[0].by_name},
            scored=parts[0].scored,
        )


@dataclass(frozen=True)
class Sampling:
    config: RolloutConfig
    models: dict[str, ChatModel]  # that generate, by their parts in the run
    tokenizer: Tokenizer
    loop: EventLoop
    check: Callable[[], None]  # raises if the run has failed or ended
    reward_functions: Rewards | None
    reward_model: RewardModel | None
    judge: dict[str, str] | None  # how rewards reach it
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

    def publish(self, version: int) -> None:
        if "policy" in self.models:
            self.models["policy"].service.publish(version)

    def generate(
        self, authors: list[str], examples: list[Example], version: int, stream: tuple[int, ...]
    ) -> Generation:
        """`authors` has each prompt's model. `version` is that of the policy, and `stream` picks the random numbers."""
        if "policy" in authors:
            self.publish(version)
        result = self.loop.start(self.play(authors, examples, version, stream))
        while not result.done():
            busy = any(model.service.busy for model in self.models.values())
            with phase("generate" if busy or not self.config.settings.multi_turn else "tool"):
                self._await_change(result, busy)
        return result.result()

    async def play(
        self, authors: list[str], examples: list[Example], version: int, stream: tuple[int, ...]
    ) -> Generation:
        """The same, on the event loop, with weights that have been published."""
        runners = [
            GroupRunner(self.config, self.models[author], example, stream, number, version)
            for number, (author, example) in enumerate(zip(authors, examples, strict=True))
        ]
        rollouts = await asyncio.gather(*(runner.play() for runner in runners))
        unscored = np.full((len(rollouts), self.config.samples), np.nan)
        return Generation(rollouts, episode_metrics(rollouts, self.config.settings), unscored)

    def score(self, generations: list[Generation], *, steps_done: int, training: bool) -> list[Generation]:
        """With their rewards. Each function is called once for all of them."""
        assert self.reward_functions
        rollouts = [rollout for generation in generations for rollout in generation.rollouts]
        attempts = [self._attempt(rollout, episode) for rollout in rollouts for episode in rollout.episodes]
        state = {"global_step": steps_done, "max_steps": self.total_steps, "training": training}
        with phase("reward"):
            others = self._other_rewards(rollouts, attempts)
            scores = self.reward_functions.score(attempts, others, state, self.check, self.judge)
        scored, start = [], 0
        for generation in generations:
            shape, own = generation.rewards.shape, slice(start, start := start + generation.rewards.size)
            part = self.reward_functions.part_of(scores, attempts, own)
            by_name = {name: values.reshape(shape) for name, values in part.by_name.items()}
            passed = None if part.passed is None else part.passed.reshape(shape)
            metrics = part.metrics | generation.metrics
            scored.append(Generation(generation.rollouts, metrics, part.total.reshape(shape), passed, by_name, True))
        return scored

    def _attempt(self, rollout: Rollout, episode: Episode) -> Attempt:
        settings = self.config.settings
        return Attempt(
            example=rollout.example,
            answer=episode.messages or episode.text,
            ids=episode.tokens[episode.sampled].tolist(),
            images=(*(() if settings.agent else rollout.example.group.images), *episode.images),
            opens_reasoning=bool(self.opened_reasoning(rollout)),
            environment=episode.attributes if settings.environment else None,
            failed=bool(episode.failure),
        )

    def _other_rewards(self, rollouts: list[Rollout], attempts: list[Attempt]) -> dict[str, Sequence[float | None]]:
        settings, others = self.config.settings, dict[str, Sequence[float | None]]()
        if settings.environment or settings.agent:
            others["agent" if settings.agent else "environment"] = [episode.reward for episode in episodes(rollouts)]
        if self.reward_model:
            examples, answers = [each.example for each in attempts], [each.answer for each in attempts]
            pairs = zip(attempts, self.reward_model(examples, answers).tolist(), strict=True)
            others["reward_model"] = [None if attempt.failed else score for attempt, score in pairs]
        return others

    def _await_change(self, result: Future[Any], busy: bool) -> None:
        """Until it is done, or the samplers begin or cease to work."""
        while futures.wait([result], _POLL_SECONDS).not_done:
            self.check()
            if busy != any(model.service.busy for model in self.models.values()):
                return

    def opened_reasoning(self, rollout: Rollout) -> str:
        """The <think> with which the chat template ends the prompt, or nothing. An agent gets its reasoning apart."""
        return "" if self.config.settings.agent else self.tokenizer.opened_reasoning(rollout.example.group.prefix)
