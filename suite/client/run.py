"""All that a recipe sees of a run."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from suite.batch.groups import Array, Example
from suite.client.batches import Answers, Batch, Samples
from suite.client.feed import Feed
from suite.client.models import FrozenModel, Policy
from suite.common.json_log import LogRow
from suite.common.metrics import Metrics
from suite.data.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class Run:
    """A recipe iterates over one of `batches`, `rollouts` and `answers`, and yields metrics once for each step.

    It validates by the same verbs: they then give the validation rows, and `train_step` only measures.
    Of the models, those exist that the recipe's settings declare.
    """

    policy: Policy
    critic: Policy
    reference: FrozenModel
    teacher: FrozenModel
    sampler_correction: str | None  # `rollout_importance_sampling_mode`, with its default worked out
    _tokenizer: Tokenizer
    _feed: Feed

    @property
    def training(self) -> bool:
        """False during validation."""
        return self.policy.training

    @property
    def temperature(self) -> float:
        """That of sampling. Log-probabilities of samples are taken at it too."""
        return self._feed.sampling.config.settings.temperature if self._feed.sampling else 1.0

    @property
    def max_completion_length(self) -> int:
        return self._feed.sampling.config.settings.max_completion_length if self._feed.sampling else 0

    def token_id(self, word: str) -> int:
        """The id of a word that is one token."""
        return self._tokenizer.token_id(word)

    def batches(self) -> Iterator[Batch]:
        """Each step's rows, as they are."""
        return map(Batch, self._feed.rows)

    def rollouts(
        self,
        *,
        group_filter: Callable[[Array], bool] | None = None,
        max_resamples: int = 3,
        mask_truncated: bool = False,
        mask_unscored: bool = False,
    ) -> Iterator[Samples]:
        """Sample and score each batch of prompts. Take one step for each of the samples' `minibatches`.

        The completions, and the metrics of sampling and of the rewards, are logged with those steps. With `max_lag`,
        later batches are under way meanwhile.

        Args:
            group_filter: Says from a group's rewards whether to keep it. Dropped groups make way for those of random
                prompts. It may be called in another thread, and is not called in validation.
            max_resamples: How often to sample replacements. A group that still has none then stays.
            mask_truncated: Leave the completions that were cut off without scored tokens.
            mask_unscored: Likewise those that got no reward.
        """
        keep = group_filter if self.training else None
        return self._feed.rollouts(keep, max_resamples, mask_truncated, mask_unscored)

    def answers(self, *, policy_share: float, others_from: Literal["rows", "teacher"] = "rows") -> Iterator[Answers]:
        """Each step's conversations, with the teacher's states. Samples are logged, and go ahead, as in `rollouts`.

        Args:
            policy_share: The chance that the policy writes a step's last answers.
            others_from: Where those of the other steps come from.
        """
        return self._feed.answers(policy_share, others_from)


Recipe = Callable[[Run, Any], Iterator[Metrics]]


def run_recipe(
    recipe: Recipe, run: Run, settings: Any, rows: Iterable[list[Example]], *, training: bool, samples_before: int = 0
) -> Iterator[tuple[Metrics, list[LogRow]]]:
    """The controller's side: each step's metrics and completions, where `rows` has each step's rows."""
    sampling = run._feed.sampling
    if not training:
        run = dataclasses.replace(run, policy=run.policy._measuring(), critic=run.critic._measuring())
        sampling = sampling and sampling.for_validation()
    feed = dataclasses.replace(
        run._feed, policy=run.policy, sampling=sampling, rows=rows, samples_before=samples_before
    )
    for metrics in recipe(dataclasses.replace(run, _feed=feed), settings):
        sampling_metrics, completions = feed.unlogged.popleft() if feed.unlogged else ({}, [])
        yield metrics | sampling_metrics, completions
