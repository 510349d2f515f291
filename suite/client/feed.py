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
from suite.client.batches import Answers, Author, Batch, Minibatch, Samples
from suite.client.models import FrozenModel, Policy
from suite.client.pipeline import Pipeline
from suite.client.rollouts import Episode, sampled_logprobs
from suite.client.sample_rows import brief_rows, whole_rows
from suite.client.sampling import Generation, Sampling
from suite.common.errors import RunError
from suite.common.json_log import LogRow
from suite.common.metrics import Mean, Metrics
from suite.data.dataset import Dataset
from suite.methods.method import Method

A = TypeVar("A")
B = TypeVar("B")
ONCE = "Yield once for each batch, or for each of its `minibatches`; `yield {}` trains nothing."


class Schedule(NamedTuple):
    rows_per_step: int
    steps_per_round: int  # whose rows are sampled at once
    rounds: int  # through those samples
    batches_ahead: int


class PromptBatch(NamedTuple):
    examples: list[Example]
    step: int  # the first that will train on it
    version: int  # of the weights that sample it


@dataclass
class _Draw:
    batch: PromptBatch
    generation: Generation
    first_rewards: Array | None = None  # before any group was replaced
    refused: list[int] = field(default_factory=list)  # the groups that `group_filter` dropped and nothing replaced


@dataclass
class Feed:
    """One pass over rows: the whole of training, or one validation."""

    policy: Policy
    teacher: FrozenModel | None
    pipeline: Pipeline
    schedule: Schedule
    sampling: Sampling | None
    method: Method
    spare_rows: Dataset  # where replacements for dropped groups come from
    rows: Iterable[list[Example]] = ()  # each step's
    samples_before: int = 0  # the completions that this pass has given
    # For each coming step, the metrics and the completions of its samples.
    unlogged: collections.deque[tuple[Metrics, list[LogRow]]] = field(default_factory=collections.deque, init=False)

    def batches(self) -> Iterator[Batch]:
        for examples in self.rows:
            self._hand_over([({}, [])])
            yield Batch(examples)

    def rollouts(
        self, keep: Callable[[Array], bool] | None, max_resamples: int, mask_truncated: bool, mask_unscored: bool
    ) -> Iterator[Samples]:
        filters = self.policy.training and (keep or "group_filter" in self.method.hooks)

        def sample(batch: PromptBatch) -> _Draw:
            draw = _Draw(batch, self._generate("policy", batch))
            return self._replace_dropped(draw, keep, max_resamples) if filters else draw

        def score(draw: _Draw) -> tuple[_Draw, Samples]:
            generation = draw.generation = self._score(draw.generation, draw.batch)
            masked = np.isnan(generation.rewards) if mask_unscored else np.zeros(generation.rewards.shape, bool)
            masked[draw.refused] = True
            if mask_truncated:
                masked |= _per_episode(generation, lambda episode: episode.truncated)
            groups = [rollout.group(~row) for rollout, row in zip(generation.rollouts, masked, strict=True)]
            return draw, self._samples(generation, groups)

        for batch, (draw, samples) in self._prepare(sample, score):
            self._log(batch, draw.generation)
            if self.policy.training and self.method.curriculum:
                rewards = samples.rewards if draw.first_rewards is None else draw.first_rewards
                for step, prompts in enumerate(self._steps(len(rewards)), batch.step):
                    self.method.curriculum.observe(step, rewards[prompts])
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
            if not self.teacher:
                raise RunError("the recipe asks for a teacher's states, but this run has none. Set `based_on: gkd`.")
            author, groups, generation = sampled
            states = self.teacher.states(groups)
            if self.policy.training:
                self.pipeline.delivered = states._delivered
            return generation, Answers(author, groups, states)

        for batch, (generation, answers) in self._prepare(sample, ask_teacher):
            if generation:
                self._log(batch, generation)
            else:
                self._hand_over([({}, [])])
            yield answers

    @property
    def _sampling(self) -> Sampling:
        if not self.sampling:
            raise RunError("the recipe asks for samples, but this run has no sampler. Set `based_on: grpo`.")
        return self.sampling

    def _prepare(self, sample: Callable[[PromptBatch], A], score: Callable[[A], B]) -> Iterator[tuple[PromptBatch, B]]:
        """`score(sample(batch))` for each batch. With `max_lag`, later ones are under way while the recipe trains.

        So neither function may use the trainer's models, and only `sample` the samplers.
        """
        policy = self.policy
        steps = self.schedule.steps_per_round * self.schedule.rounds if policy.training else 1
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
        steps_done = batch.step - 1 if self.policy.training else batch.version  # validation's batches take no steps
        return self._sampling.score(generation, steps_done=steps_done, training=self.policy.training)

    def _replace_dropped(self, draw: _Draw, keep: Callable[[Array], bool] | None, attempts: int) -> _Draw:
        """The metrics stay those of the first draw, which no filter has biased."""
        batch = draw.batch
        generation = self._score(draw.generation, batch)

        def verdicts(scored: Generation) -> tuple[Array, Array]:
            """For each group: whether the user's `group_filter` allows it, and whether the recipe wants it too."""
            groups = zip(scored.rollouts, scored.rewards, strict=True)
            allowed = [
                self.method.keeps(each.example, rewards, batch.step, generation.metrics) for each, rewards in groups
            ]
            return np.array(allowed), np.array(allowed) & [not keep or bool(keep(each)) for each in scored.rewards]

        first_rewards = generation.rewards.copy()
        allowed, wanted = verdicts(generation)
        if "group_filter" in self.method.hooks:
            generation.metrics["filtered_share"] = Mean.of(~allowed)
        # A curriculum is not asked from this thread, and no row that it has not chosen may take a place.
        spare_rows = batch.examples if self.method.curriculum else self.spare_rows
        for attempt in range(1, attempts + 1):
            if wanted.all():
                break
            numbers = self._random(batch, attempt).randint(len(spare_rows), size=len(batch.examples))
            others = batch._replace(examples=[spare_rows[int(number)] for number in numbers])
            fresh = self._score(self._generate("policy", others, attempt), batch)
            for old, new in zip(np.flatnonzero(~wanted), np.flatnonzero(verdicts(fresh)[1]), strict=False):
                allowed[old] = wanted[old] = True
                generation.rollouts[old] = fresh.rollouts[new]
                generation.rewards[old] = fresh.rewards[new]
                for name, values in generation.by_name.items():
                    values[old] = fresh.by_name[name][new]
        return _Draw(batch, generation, first_rewards, refused=np.flatnonzero(~allowed).tolist())

    def _without_last_answer(self, example: Example) -> Example:
        if not example.group.branches:
            return example
        (chat,) = example.group.branches
        answer_starts = np.flatnonzero(chat.scored[1:] & ~chat.scored[:-1]) + 1
        prefix = chat.tokens[: answer_starts[-1]]
        prompt = self._sampling.config.tokenizer.spell(prefix[prefix >= 0].tolist())  # an image's ids are negative
        return replace(example, group=Group(prefix, [], images=example.group.images), prompt=prompt)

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
            rewards_by_name=generation.by_name,
            lengths=_per_episode(generation, lambda episode: len(episode.logprobs)),
            truncated=_per_episode(generation, lambda episode: bool(episode.truncated)),
            completions=[[episode.text for episode in rollout.episodes] for rollout in generation.rollouts],
            sampler_logprobs=sampled_logprobs(generation.rollouts, groups),
            teacher_logprobs=self.teacher.logprobs(groups, temperature=temperature) if self.teacher else None,
            minibatches=[
                Minibatch(groups[prompts], completions=slice(prompts.start * size, prompts.stop * size))
                for prompts in self._steps(len(groups)) * (self.schedule.rounds if self.policy.training else 1)
            ],
        )

    def _log(self, batch: PromptBatch, generation: Generation) -> None:
        if not self.policy.training:
            samples = list(whole_rows(generation, self._sampling))
            self._hand_over([(generation.metrics, samples)])
            self.samples_before += len(samples)
            return
        first_round = [list(brief_rows(generation, prompts)) for prompts in self._steps(len(generation.rollouts))]
        later_rounds: list[list[LogRow]] = [[] for _ in first_round * (self.schedule.rounds - 1)]
        steps = enumerate(first_round + later_rounds, batch.step)
        self._hand_over([(generation.metrics | {"lag": step - 1 - batch.version}, rows) for step, rows in steps])

    def _hand_over(self, steps: list[tuple[Metrics, list[LogRow]]]) -> None:
        """The steps of the batch that the recipe is about to get."""
        if self.policy.training and self.unlogged:
            raise RunError(f"the recipe asked for another batch before it had yielded step {self.policy.step}. {ONCE}")
        self.unlogged += steps


def _per_episode(generation: Generation, measure: Callable[[Episode], float]) -> Array:
    return np.array([list(map(measure, rollout.episodes)) for rollout in generation.rollouts])
