"""All that a recipe sees of a run."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from suite.config.config import Config
from suite.config.online import GkdSettings
from suite.data.batch import Example
from suite.data.dataset import Dataset
from suite.data.tokenizer import Tokenizer
from suite.inputs import Inputs
from suite.recipes.reward_model import RewardModel
from suite.recipes.rollouts import Rollout, Samplers, completions
from suite.recipes.verbs import Policy, Scorer
from suite.rewards.scoring import Rewards, Scores
from suite.runtime.workers import Workers
from suite.telemetry.journal import Row
from suite.telemetry.metrics import Metrics
from suite.telemetry.phases import phase


@dataclass
class Run:
    """A recipe yields one set of metrics for each of `batches`."""

    policy: Policy
    critic: Policy
    reference: Scorer
    teacher: Scorer
    tokenizer: Tokenizer
    rows: Dataset  # all training rows
    samplers: dict[str, Samplers]
    reward_functions: Rewards | None
    batches: Iterable[list[Example]] = ()
    completions: list[Row] = field(default_factory=list)  # those sampled since the loop last took them

    @property
    def temperature(self) -> float:
        sampling = self.policy.config.sampling
        return sampling.temperature if sampling else 1.0

    def random(self, purpose: int) -> np.random.RandomState:
        """A generator that depends on the seed and the step alone."""
        return np.random.RandomState([self.policy.config.run.seed, 2, self.policy.version + 1, purpose])

    def sample(self, examples: list[Example], model: str = "policy", attempt: int = 0) -> tuple[list[Rollout], Metrics]:
        # Validation draws the same random numbers every time, so that only the model differs.
        policy = self.policy
        stream = (0, policy.version + 1, attempt) if policy.training else (1, len(self.completions))
        rollouts, metrics = self.samplers[model].sample(examples, policy.version, stream)
        prompts = [rollout.example.prompt for rollout in rollouts for _ in rollout.completions]
        texts = self.tokenizer.decode([completion.tokens.tolist() for completion in completions(rollouts)])
        self.completions += [
            {"prompt": p, "completion": t, "reward": None} for p, t in zip(prompts, texts, strict=True)
        ]
        return rollouts, metrics

    def sample_and_reward(self, examples: list[Example], attempt: int = 0) -> tuple[list[Rollout], Scores, Metrics]:
        assert self.reward_functions
        rollouts, metrics = self.sample(examples, attempt=attempt)
        ids = [completion.tokens.tolist() for completion in completions(rollouts)]
        rows = self.completions[-len(ids) :]
        repeated = [rollout.example for rollout in rollouts for _ in rollout.completions]
        with phase("reward"):
            scores = self.reward_functions.score(repeated, [row["completion"] for row in rows], ids)
        for row, reward in zip(rows, scores.total.tolist(), strict=True):
            row["reward"] = None if math.isnan(reward) else reward
        return rollouts, scores, scores.metrics | metrics


@contextlib.contextmanager
def assemble(config: Config, workers: Workers, inputs: Inputs, rewards: Rewards | None, done: int) -> Iterator[Run]:
    """Over workers that have loaded the checkpoint of step `done`. After a restart, a new one is assembled."""
    samplers = {"policy": Samplers(config, workers)} if config.algorithm.samples else {}
    if isinstance(config.algorithm, GkdSettings):
        samplers["teacher"] = Samplers(config, workers, "teacher")
    if rewards and inputs.reward_tokenizer:
        rewards.model = RewardModel(Scorer(config, workers, "reward"), inputs.reward_tokenizer)
    yield Run(
        policy=Policy(config, workers, "policy", done),
        critic=Policy(config, workers, "critic", done),
        reference=Scorer(config, workers, "reference"),
        teacher=Scorer(config, workers, "teacher"),
        tokenizer=inputs.tokenizer,
        rows=inputs.data.train,
        samplers=samplers,
        reward_functions=rewards,
    )
