"""All that a recipe sees of a run."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from suite.data.batch import Example
from suite.data.tokenizer import Tokenizer
from suite.recipes.rollouts import Samplers, Samples
from suite.recipes.verbs import Policy, Scorer
from suite.rewards.scoring import Rewards, Scores
from suite.telemetry.journal import Row


@dataclass
class Run:
    """A recipe yields one set of metrics for each of `batches` or `rollouts`."""

    policy: Policy
    reference: Scorer
    tokenizer: Tokenizer
    batches: Iterable[list[Example]]
    samplers: Samplers | None = None
    reward_functions: Rewards | None = None
    completions: list[Row] = field(default_factory=list)  # those rewarded since the loop last took them

    @property
    def temperature(self) -> float:
        sampling = self.policy.config.sampling
        return sampling.temperature if sampling else 1.0

    def rollouts(self) -> Iterator[Samples]:
        assert self.samplers
        policy = self.policy
        for index, examples in enumerate(self.batches):
            # Validation draws the same random numbers every time, so that only the model differs.
            stream = (0, policy.version + 1) if policy.training else (1, index)
            yield self.samplers.sample(examples, policy.config.algorithm.samples_per_row, policy.version, stream)

    def rewards(self, samples: Samples) -> Scores:
        assert self.reward_functions
        examples = [
            example for example, group in zip(samples.examples, samples.groups, strict=True) for _ in group.branches
        ]
        ids = [completion.tokens.tolist() for completion in samples.completions]
        texts = self.tokenizer.decode(ids)
        scores = self.reward_functions.score(examples, texts, ids)
        self.completions += [
            {"prompt": example.prompt, "completion": text, "reward": None if reward != reward else reward}
            for example, text, reward in zip(examples, texts, scores.total.tolist(), strict=True)
        ]
        return scores
