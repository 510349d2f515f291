"""From rows to what a recipe trains on: which weights sample each batch, and what is logged of the samples."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
from msgspec.structs import replace

from suite.batch.groups import Array, Example, Group
from suite.client.batches import Answers, Author, Batch, Minibatch, Samples
from suite.client.draws import Draw, PromptBatch, Replacer, scored
from suite.client.episodes import Episode, episodes, of_scored_tokens
from suite.client.models import FrozenModel, Policy
from suite.client.partial import PartialRollouts
from suite.client.pipeline import Pipeline
from suite.client.sample_rows import brief_rows, whole_rows
from suite.client.sampling import Generation, Sampling
from suite.client.teachers import teacher_of
from suite.client.window import Window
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
    partial: bool = False  # a batch takes whichever groups are done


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
    teacher_names: Sequence[str] = ()  # of several
    overtaken: list[int] = field(default_factory=list, init=False)  # the numbers of rows that later ones have passed
    samples_before: int = 0  # the completions that this pass has given
    # For each coming step, the metrics and the completions of its samples.
    unlogged: collections.deque[tuple[Metrics, list[LogRow]]] = field(default_factory=collections.deque, init=False)

    def batches(self) -> Iterator[Batch]:
        for examples in self.rows:
            self._hand_over([({}, [])])
            yield Batch([replace(each, group=self._taught(each.group, each)) for each in examples])

    def rollouts(
        self, keep: Callable[[Array], bool] | None, max_resamples: int, mask_truncated: bool, mask_unscored: bool
    ) -> Iterator[Samples]:
        replacer = None
        if self.policy.training and (keep or "group_filter" in self.method.hooks):
            replacer = Replacer(self._sampling, self.method, self.spare_rows, keep, max_resamples)

        def sample(batch: PromptBatch) -> Draw:
            draw = Draw(batch, self._generate(["policy"] * len(batch.examples), batch))
            return replacer(draw) if replacer else draw

        def score(draw: Draw) -> tuple[Draw, Samples]:
            (generation,) = scored(self._sampling, draw.batch, [draw.generation])
            draw.generation = generation
            masked = np.isnan(generation.rewards) if mask_unscored else np.zeros(generation.rewards.shape, bool)
            masked[draw.refused] = True
            if mask_truncated:
                masked |= _per_episode(generation, lambda episode: episode.truncated)
            pairs = zip(generation.rollouts, masked, strict=True)
            groups = [self._taught(rollout.group(~row), rollout.example) for rollout, row in pairs]
            return draw, self._samples(generation, groups)

        prepared: Iterator[tuple[PromptBatch, tuple[Draw, Samples]]]
        if self._is_partial:
            prepared = ((draw.batch, score(draw)) for draw in self._partial_draws(self.rows, replacer))
        else:
            prepared = self._prepare(sample, score)
        for batch, (draw, samples) in prepared:
            self._log(batch, draw.generation)
            if self.policy.training and self.method.curriculum:
                rewards = samples.rewards if draw.first_rewards is None else draw.first_rewards
                for step, prompts in enumerate(self._steps(len(rewards)), batch.step):
                    self.method.curriculum.observe(step, rewards[prompts])
            yield samples

    def answers(self, policy_share: float, others_from: Author) -> Iterator[Answers]:
        def sample(batch: PromptBatch) -> tuple[Author, list[Group], Generation | None]:
            on_policy = batch.random(self._sampling.config.seed, 0).rand() < policy_share
            author: Author = "policy" if on_policy else others_from
            if author == "rows":
                return author, [self._taught(example.group, example) for example in batch.examples], None
            prompts = list(map(self._without_last_answer, batch.examples))
            authors = ["policy" if on_policy else teacher_of(each, self.teacher_names) or "teacher" for each in prompts]
            return written_by(author, self._generate(authors, batch._replace(examples=prompts)))

        def written_by(author: Author, generation: Generation) -> tuple[Author, list[Group], Generation | None]:
            return (
                author,
                [self._taught(rollout.group(), rollout.example) for rollout in generation.rollouts],
                generation,
            )

        def ask_teacher(sampled: tuple[Author, list[Group], Generation | None]) -> tuple[Generation | None, Answers]:
            if not self.teacher:
                raise RunError("the recipe asks for a teacher's states, but this run has none. Set `based_on: gkd`.")
            author, groups, generation = sampled
            states = self.teacher.states(groups)
            if self.policy.training:
                self.pipeline.delivered = states._delivered
            return generation, Answers(author, groups, states)

        prepared: Iterator[tuple[PromptBatch, tuple[Generation | None, Answers]]]
        if self._is_partial:
            draws = self._partial_draws((list(map(self._without_last_answer, own)) for own in self.rows), None)
            prepared = ((draw.batch, ask_teacher(written_by("policy", draw.generation))) for draw in draws)
        else:
            prepared = self._prepare(sample, ask_teacher)
        for batch, (generation, answers) in prepared:
            if generation:
                self._log(batch, generation, by_policy=answers.author == "policy")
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
                if ahead:  # now, before the trainer goes on
                    self._sampling.publish(policy.version)
                # Validation draws the same random numbers every time, so that only the model differs.
                stream = None if policy.training else (1, self.samples_before)
                started.append(PromptBatch(examples, step, policy.version, stream))
                yield partial(sample, started[-1])

        for result in self.pipeline.run(jobs(), score, ahead):
            yield started.popleft(), result

    @property
    def _is_partial(self) -> bool:
        return self.schedule.partial and self.policy.training

    def _partial_draws(self, rows: Iterable[list[Example]], replacer: Replacer | None) -> Iterator[Draw]:
        schedule, policy = self.schedule, self.policy
        window = Window[Draw](schedule.rows_per_step * schedule.steps_per_round, schedule.batches_ahead)
        steps = itertools.count(policy.version + 1, schedule.steps_per_round * schedule.rounds)
        rollouts = PartialRollouts(self._sampling, self.pipeline, window, replacer)
        for draw in rollouts.draws(itertools.chain.from_iterable(rows), steps, lambda: policy.version):
            self.overtaken = window.overtaken
            yield draw

    def _generate(self, authors: list[str], batch: PromptBatch) -> Generation:
        return self._sampling.generate(authors, batch.examples, batch.version, batch.stream_of(0))

    def _taught(self, group: Group, example: Example) -> Group:
        return replace(group, teacher=teacher_of(example, self.teacher_names))

    def _without_last_answer(self, example: Example) -> Example:
        if not example.group.branches:
            return example
        (chat,) = example.group.branches
        answer_starts = np.flatnonzero(chat.scored[1:] & ~chat.scored[:-1]) + 1
        prefix = chat.tokens[: answer_starts[-1]]
        prompt = self._sampling.tokenizer.spell(prefix[prefix >= 0].tolist())  # an image's ids are negative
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
            sampler_logprobs=of_scored_tokens(generation.rollouts, groups, "logprobs"),
            sampler_versions=of_scored_tokens(generation.rollouts, groups, "versions"),
            teacher_logprobs=self.teacher.logprobs(groups, temperature=temperature) if self.teacher else None,
            minibatches=[
                Minibatch(groups[prompts], completions=slice(prompts.start * size, prompts.stop * size))
                for prompts in self._steps(len(groups)) * (self.schedule.rounds if self.policy.training else 1)
            ],
        )

    def _log(self, batch: PromptBatch, generation: Generation, by_policy: bool = True) -> None:
        if not self.policy.training:
            samples = list(whole_rows(generation, self._sampling))
            self._hand_over([(generation.metrics, samples)])
            self.samples_before += len(samples)
            return
        for episode in () if by_policy else episodes(generation.rollouts):
            episode.versions[:] = batch.version  # a teacher's weights have none
        first_round = [list(brief_rows(generation, prompts)) for prompts in self._steps(len(generation.rollouts))]
        later_rounds: list[list[LogRow]] = [[] for _ in first_round * (self.schedule.rounds - 1)]
        shares = self._steps(len(generation.rollouts)) * self.schedule.rounds
        steps = enumerate(zip(shares, first_round + later_rounds, strict=True), batch.step)
        self._hand_over([(self._step_metrics(generation, prompts, step), rows) for step, (prompts, rows) in steps])

    def _step_metrics(self, generation: Generation, prompts: slice, step: int) -> Metrics:
        lags = step - 1 - np.concatenate([episode.versions for episode in episodes(generation.rollouts[prompts])])
        metrics = generation.metrics | {"lag": int(lags.max(initial=0))}
        if self.schedule.partial:
            metrics["mean_lag"] = Mean.of(lags)
        if policy := self._sampling.models.get("policy"):
            metrics["rollout_replicas"] = policy.service.replicas
        return metrics

    def _hand_over(self, steps: list[tuple[Metrics, list[LogRow]]]) -> None:
        """The steps of the batch that the recipe is about to get."""
        if self.policy.training and self.unlogged:
            raise RunError(f"the recipe asked for another batch before it had yielded step {self.policy.step}. {ONCE}")
        self.unlogged += steps


def _per_episode(generation: Generation, measure: Callable[[Episode], float]) -> Array:
    return np.array([list(map(measure, rollout.episodes)) for rollout in generation.rollouts])
