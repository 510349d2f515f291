"""From rows to what a recipe trains on: which weights sample each batch, and what is logged of the samples."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
from msgspec.structs import replace

from suite.batch.groups import Array, Example, Group
from suite.client.batches import Answers, Author, Minibatch, Samples
from suite.client.models import FrozenModel, Policy
from suite.client.pipeline import Pipeline
from suite.client.rollouts import sampled_logprobs
from suite.client.sample_rows import brief_rows, whole_rows
from suite.client.sampling import Generation, Sampling
from suite.common.errors import RunError
from suite.common.json_log import LogRow
from suite.common.metrics import Metrics
from suite.data.dataset import Dataset

A = TypeVar("A")
B = TypeVar("B")


class Schedule(NamedTuple):
    rows_per_step: int
    steps_per_batch: int  # that train on what is sampled at once
    batches_ahead: int


class PromptBatch(NamedTuple):
    examples: list[Example]
    step: int  # the first that will train on it
    version: int  # of the weights that sample it


@dataclass
class Feed:
    """One pass over rows: the whole of training, or one validation."""

    policy: Policy
    teacher: FrozenModel | None
    pipeline: Pipeline
    schedule: Schedule
    sampling: Sampling | None
    spare_rows: Dataset  # where replacements for dropped groups come from
    rows: Iterable[list[Example]] = ()  # each step's
    samples_before: int = 0  # the completions that this pass has given
    # For each coming step, the metrics and the completions of its samples.
    unlogged: collections.deque[tuple[Metrics, list[LogRow]]] = field(default_factory=collections.deque, init=False)

    def rollouts(
        self, keep: Callable[[Array], bool] | None, max_resamples: int, mask_truncated: bool, mask_unscored: bool
    ) -> Iterator[Samples]:
        def sample(batch: PromptBatch) -> tuple[Generation, PromptBatch]:
            generation = self._generate("policy", batch)
            return self._replace_dropped(generation, batch, keep, max_resamples) if keep else generation, batch

        def score(sampled: tuple[Generation, PromptBatch]) -> tuple[Generation, Samples]:
            generation = self._score(*sampled)
            masked = np.isnan(generation.rewards) if mask_unscored else np.zeros(generation.rewards.shape, bool)
            if mask_truncated:
                masked |= [[episode.truncated for episode in rollout.episodes] for rollout in generation.rollouts]
            groups = [rollout.group(~row) for rollout, row in zip(generation.rollouts, masked, strict=True)]
            return generation, self._samples(generation, groups)

        for batch, (generation, samples) in self._prepare(sample, score):
            self._log(batch, generation)
            yield samples

    def answers(self, policy_share: float, others_from: Author) -> Iterator[Answers]:
        def sample(batch: PromptBatch) -> tuple[Author, list[Group], Generation | None]:
            author: Author = "policy" if self._random(batch, 0).rand() < policy_share else others_from
            if author == "rows":
                return author, [example.group for example in batch.examples], None
            prompts = [self._without_last_answer(example) for example in batch.examples]
            generation = self._generate(author, batch._replace(examples=prompts))
            return author, [rollout.group() for rollout in generation.rollouts], generation

        def ask_teacher(sampled: tuple[Author, list[Group], Generation | None]) -> tuple[Generation | None, Answers]:
            assert self.teacher
            author, groups, generation = sampled
            states = self.teacher.states(groups)
            if self.policy.training:
                self.pipeline.delivered = states._delivered
            return generation, Answers(author, groups, states)

        for batch, (generation, answers) in self._prepare(sample, ask_teacher):
            if generation:
                self._log(batch, generation)
            yield answers

    @property
    def _sampling(self) -> Sampling:
        if not self.sampling:
            raise RunError("the recipe asks for samples, but its settings do not declare it `online`.")
        return self.sampling

    def _prepare(self, sample: Callable[[PromptBatch], A], score: Callable[[A], B]) -> Iterator[tuple[PromptBatch, B]]:
        """`score(sample(batch))` for each batch. With `max_lag`, later ones are under way while the recipe trains.

        So neither function may use the trainer's models, and only `sample` the samplers.
        """
        policy = self.policy
        steps = self.schedule.steps_per_batch if policy.training else 1
        ahead = self.schedule.batches_ahead if policy.training else 0
        started: collections.deque[PromptBatch] = collections.deque()

        def jobs() -> Iterator[Callable[[], A]]:
            rows = iter(self.rows)
            for step in itertools.count(policy.version + 1, steps):
                examples = [example for own in itertools.islice(rows, steps) for example in own]
                if not examples:
                    return
                if ahead and "policy" in self._sampling.replicas:  # now, before the trainer goes on
                    self._sampling.replicas["policy"].publish(policy.version)
                started.append(PromptBatch(examples, step, policy.version))
                yield partial(sample, started[-1])

        for result in self.pipeline.run(jobs(), score, ahead):
            yield started.popleft(), result

    def _random(self, batch: PromptBatch, purpose: int) -> np.random.RandomState:
        """A generator that depends on the seed and the step alone."""
        return np.random.RandomState([self._sampling.config.seed, 2, batch.step, purpose])

    def _generate(self, model: str, batch: PromptBatch, attempt: int = 0) -> Generation:
        # Validation draws the same random numbers every time, so that only the model differs.
        stream = (0, batch.step, attempt) if self.policy.training else (1, self.samples_before)
        return self._sampling.generate(model, batch.examples, batch.version, stream)

    def _score(self, generation: Generation, batch: PromptBatch) -> Generation:
        return self._sampling.score(generation, steps_done=batch.step - 1, training=self.policy.training)

    def _replace_dropped(
        self, generation: Generation, batch: PromptBatch, keep: Callable[[Array], bool], attempts: int
    ) -> Generation:
        """The metrics stay those of the first draw, which no filter has biased."""
        generation = self._score(generation, batch)
        for attempt in range(1, attempts + 1):
            dropped = [index for index, rewards in enumerate(generation.rewards) if not keep(rewards)]
            if not dropped:
                break
            numbers = self._random(batch, attempt).randint(len(self.spare_rows), size=len(batch.examples))
            others = batch._replace(examples=[self.spare_rows[int(number)] for number in numbers])
            fresh = self._score(self._generate("policy", others, attempt), batch)
            kept = (index for index, rewards in enumerate(fresh.rewards) if keep(rewards))
            for old, new in zip(dropped, kept, strict=False):
                generation.rollouts[old] = fresh.rollouts[new]
                generation.rewards[old] = fresh.rewards[new]
                for name, values in generation.by_name.items():
                    values[old] = fresh.by_name[name][new]
        return generation

    def _without_last_answer(self, example: Example) -> Example:
        if not example.group.branches:
            return example
        (chat,) = example.group.branches
        answer_starts = np.flatnonzero(chat.scored[1:] & ~chat.scored[:-1]) + 1
        prefix = chat.tokens[: answer_starts[-1]]
        return replace(example, group=Group(prefix, []), prompt=self._sampling.config.tokenizer.spell(prefix.tolist()))

    def _steps(self, prompts: int) -> list[slice]:
        """Each step's prompts."""
        size = self.schedule.rows_per_step
        return [slice(start, start + size) for start in range(0, prompts, size)]

    def _samples(self, generation: Generation, groups: list[Group]) -> Samples:
        size, temperature = self._sampling.config.samples, self._sampling.config.settings.temperature
        return Samples(
            examples=[rollout.example for rollout in generation.rollouts],
            groups=groups,
            rewards=generation.rewards,
            sampler_logprobs=sampled_logprobs(generation.rollouts, groups),
            teacher_logprobs=self.teacher.logprobs(groups, temperature=temperature) if self.teacher else None,
            minibatches=[
                Minibatch(groups[prompts], completions=slice(prompts.start * size, prompts.stop * size))
                for prompts in self._steps(len(groups))
            ],
        )

    def _log(self, batch: PromptBatch, generation: Generation) -> None:
        if not self.policy.training:
            samples = list(whole_rows(generation, self._sampling))
            self.unlogged.append((generation.metrics, samples))
            self.samples_before += len(samples)
            return
        for step, prompts in enumerate(self._steps(len(generation.rollouts)), batch.step):
            metrics = generation.metrics | {"lag": step - 1 - batch.version}
            self.unlogged.append((metrics, list(brief_rows(generation, prompts))))
