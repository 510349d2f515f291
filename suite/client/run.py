"""All that a recipe sees of a run."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import numpy as np

from suite.batch.groups import Array, Example, Group
from suite.batch.packing import Costs
from suite.client.episode_runner import EpisodeRunner, RolloutConfig
from suite.client.models import Policy, Scorer, TeacherStates
from suite.client.pipeline import Pipeline
from suite.client.replicas import Replicas
from suite.client.reward_model import RewardModel
from suite.client.rollouts import Rollout, episodes
from suite.common.json_log import LogRow
from suite.common.metrics import Metrics
from suite.common.phases import phase
from suite.config.config import Config
from suite.controller.inputs import Inputs
from suite.data.dataset import Dataset
from suite.data.tokenizer import Tokenizer
from suite.environments.toolbox import Toolbox
from suite.models.families import read_architecture
from suite.rewards.scoring import Rewards, Scores
from suite.rpc.workers import Workers

A = TypeVar("A")
B = TypeVar("B")


@dataclass(frozen=True)
class PromptBatch:
    """The rows of a batch that is to be sampled."""

    examples: list[Example]
    step: int  # the first that will train on it
    version: int  # of the weights that sample it


@dataclass
class Samples:
    rollouts: list[Rollout]
    version: int
    metrics: Metrics
    scores: Scores | None = None

    @property
    def rewards(self) -> Array:
        """A view of the scores as [prompts, completions]; NaN where there is none."""
        shape = len(self.rollouts), len(self.rollouts[0].episodes)
        return self.scores.total.reshape(shape) if self.scores else np.full(shape, np.nan)


@dataclass
class Run:
    """A recipe yields one set of metrics for each of `batches`."""

    policy: Policy
    critic: Policy
    reference: Scorer
    teacher: Scorer
    tokenizer: Tokenizer
    rows: Dataset  # all training rows
    pipeline: Pipeline
    samplers: dict[str, Replicas]
    setup: RolloutConfig | None
    reward_functions: Rewards | None
    reward_model: RewardModel | None
    batches: Iterable[list[Example]] = ()
    completions: list[LogRow] = field(default_factory=list)  # those used since the loop last took them

    @property
    def temperature(self) -> float:
        sampling = self.policy.config.sampling
        return sampling.temperature if sampling else 1.0

    def random(self, draw: PromptBatch, purpose: int) -> np.random.RandomState:
        """A generator that depends on the seed and the step alone."""
        return np.random.RandomState([self.policy.config.run.seed, 2, draw.step, purpose])

    def prepared(self, sample: Callable[[PromptBatch], A], judge: Callable[[A], B]) -> Iterator[B]:
        """`judge(sample(draw))` for each batch. With `max_lag`, later ones are under way while the recipe trains.

        So neither function may use the trainer's models, and only `sample` the samplers.
        """
        policy, config = self.policy, self.policy.config
        steps, ahead = (config.algorithm.steps_per_batch, config.batches_ahead) if policy.training else (1, 0)

        def samplings() -> Iterator[Callable[[], A]]:
            batches = iter(self.batches)
            for step in itertools.count(policy.version + 1, steps):
                if not (examples := list(itertools.chain(*itertools.islice(batches, steps)))):
                    return
                if ahead and "policy" in self.samplers:  # now, before the trainer goes on
                    self.samplers["policy"].publish(policy.version)
                yield partial(sample, PromptBatch(examples, step, policy.version))

        return self.pipeline.run(samplings(), judge, ahead)

    def sample(self, draw: PromptBatch, model: str = "policy", attempt: int = 0) -> Samples:
        assert self.setup
        # Validation draws the same random numbers every time, so that only the model differs.
        stream = (0, draw.step, attempt) if self.policy.training else (1, len(self.completions))
        rollouts, metrics = EpisodeRunner(self.setup, self.samplers[model], draw.examples, stream).run(draw.version)
        return Samples(rollouts, draw.version, metrics)

    def reward(self, samples: Samples) -> Samples:
        """Give them their scores, unless they have them."""
        assert self.reward_functions and self.setup
        if samples.scores:
            return samples
        played = episodes(samples.rollouts)
        examples = [rollout.example for rollout in samples.rollouts for _ in rollout.episodes]
        answers = [episode.messages or episode.text for episode in played]
        ids = [episode.tokens[episode.sampled].tolist() for episode in played]
        with phase("reward"):
            others = {"environment": [each.reward for each in played]} if self.setup.settings.environment else {}
            if self.reward_model:
                others["reward_model"] = self.reward_model(examples, answers).tolist()
            samples.scores = self.reward_functions.score(examples, answers, ids, others, self.pipeline.check)
        samples.metrics = samples.scores.metrics | samples.metrics
        return samples

    def teacher_states(self, groups: list[Group]) -> TeacherStates:
        states = self.teacher.states(groups)
        if self.policy.training:
            self.pipeline.delivered = states.delivered
        return states

    def use(self, samples: Samples, prompts: slice = slice(None)) -> Metrics:
        """Note that the coming step is on these prompts' samples, and return what is known of them."""
        for rollout, rewards in zip(samples.rollouts[prompts], samples.rewards[prompts].tolist(), strict=True):
            for episode, reward in zip(rollout.episodes, rewards, strict=True):
                row: LogRow = {"prompt": rollout.example.prompt, "completion": episode.text}
                row["reward"] = None if math.isnan(reward) else reward
                self.completions.append(row | ({"messages": episode.messages} if episode.messages else {}))
        return samples.metrics | ({"lag": self.policy.version - samples.version} if self.policy.training else {})


@contextlib.contextmanager
def assemble(config: Config, workers: Workers, inputs: Inputs, rewards: Rewards | None, done: int) -> Iterator[Run]:
    """Over workers that have loaded the checkpoint of step `done`. After a restart, a new one is assembled."""
    algorithm, tokenizer = config.algorithm, inputs.tokenizer
    samplers = {"policy": Replicas(config, workers)} if algorithm.samples else {}
    if algorithm.needs_teacher_states:
        samplers["teacher"] = Replicas(config, workers, "teacher")

    def costs(name: str) -> Costs:
        return Costs.of(read_architecture(inputs.models.get(name, inputs.models["policy"])))

    with contextlib.ExitStack() as stack:
        pipeline, setup = Pipeline(workers, config.teacher_pool_samples), None
        if config.sampling:
            vllm_limit = config.vllm.vllm_max_model_len if config.vllm and config.uses_vllm else None
            setup = RolloutConfig(
                settings=config.sampling,
                samples=algorithm.samples_per_row,
                seed=config.run.seed,
                max_length=inputs.max_length,
                context=vllm_limit or read_architecture(inputs.models["policy"]).max_positions,
                tokenizer=tokenizer,
                dialogue=inputs.dialogue,
                toolbox=stack.enter_context(contextlib.closing(Toolbox(config.sampling))),
                check=pipeline.check,
            )
        stack.callback(pipeline.close)
        reader = inputs.reward_tokenizer
        yield Run(
            policy=Policy(config, workers, "policy", done, costs=costs("policy")),
            critic=Policy(config, workers, "critic", done, costs=costs("critic")),
            reference=Scorer(config, workers, "reference", costs=costs("reference")),
            teacher=Scorer(config, workers, "teacher", costs=costs("teacher")),
            tokenizer=tokenizer,
            rows=inputs.data.train,
            pipeline=pipeline,
            samplers=samplers,
            setup=setup,
            reward_functions=rewards,
            reward_model=RewardModel(Scorer(config, workers, "reward", costs=costs("reward")), reader)
            if reader
            else None,
        )
