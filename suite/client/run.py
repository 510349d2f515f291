"""All that a recipe sees of a run."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
from msgspec.structs import asdict

from suite.batch.groups import Array
from suite.client.batches import Answers, Batch, Samples
from suite.client.feed import Feed
from suite.client.models import FrozenModel, Policy
from suite.common.errors import RunError
from suite.common.metrics import Metrics
from suite.data.tokenizer import Tokenizer
from suite.losses.advantages import group_advantages
from suite.losses.loss import Loss
from suite.losses.policy import ClippedPolicyLoss
from suite.methods.advantages import checked_advantages
from suite.methods.hook import metric_logger
from suite.methods.losses import CustomLoss, MeanOver, UserPolicyLoss, spec_of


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
    state: dict[str, Any]  # the recipe's own, which checkpoints hold as JSON. Validation gets a copy.
    _tokenizer: Tokenizer
    _feed: Feed

    @property
    def training(self) -> bool:
        """False during validation."""
        return self.policy.training

    @property
    def step(self) -> int:
        """The one being taken, from 1. In validation, the last that was taken."""
        return self.policy.step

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
        return self._feed.batches()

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
                prompts. It may be called in another thread, and is not called in validation. The config's
                `group_filter` applies beside it.
            max_resamples: How often to sample replacements. A group that still has none then stays, and is masked if
                the config's filter dropped it.
            mask_truncated: Leave the completions that were cut off without scored tokens.
            mask_unscored: Likewise those that got no reward.
        """
        return self._feed.rollouts(group_filter, max_resamples, mask_truncated, mask_unscored)

    def answers(self, *, policy_share: float, others_from: Literal["rows", "teacher"] = "rows") -> Iterator[Answers]:
        """Each step's conversations, with the teacher's states. Samples are logged, and go ahead, as in `rollouts`.

        Args:
            policy_share: The chance that the policy writes a step's last answers.
            others_from: Where those of the other steps come from.
        """
        return self._feed.answers(policy_share, others_from)

    def advantages(self, samples: Samples, rewards: Array | None = None) -> list[Array]:
        """By the config's `advantage_estimator`: for each completion, a number or one per token.

        `rewards` takes the place of the samples'. `samples.per_token` makes a target of the result.
        """
        method = self._feed.method
        rewards = samples.rewards if rewards is None else rewards
        if not (hook := method.hooks.get("advantage_estimator")):
            return list(group_advantages(rewards, *method.built_in_estimator).flatten())
        logged: Metrics = {}
        returned = hook(
            rewards=rewards.copy(),
            rewards_by_name={name: np.copy(values) for name, values in samples.rewards_by_name.items()},
            lengths=samples.lengths.copy(),
            rows=samples.rows,
            step=self.step,
            args=method.args,
            state=self.state,
            log_metric=metric_logger(logged),
        )
        for metrics, _ in self._feed.unlogged:
            metrics |= logged
        return checked_advantages(returned, rewards, samples.lengths, hook.name)

    def policy_loss(self, loss: ClippedPolicyLoss) -> ClippedPolicyLoss:
        """With the config's `policy_loss`, if it has one, in place of the clipped term."""
        method = self._feed.method
        spec = method.specs.get("policy_loss")
        return UserPolicyLoss(**asdict(loss), spec=spec, args=method.args) if spec else loss

    def custom_loss(self, function: Callable[..., Any], *, mean_over: MeanOver = "tokens") -> Loss:
        """A loss for `train_step`: the sum of what `function` returns, over the step's scored tokens or other units.

        It runs in the workers, so it must stand at the top level of a file. It is called by keyword, with those that
        it declares of `logprobs`, `entropy`, `sequence`, `lengths`, `group`, `step`, `args`, `log_metric` and the
        targets' names.
        """
        if mean_over not in get_args(MeanOver):
            raise RunError(f"`custom_loss` got mean_over={mean_over!r}. Choose from {', '.join(get_args(MeanOver))}.")
        args = self._feed.method.args
        return CustomLoss(spec=spec_of(function), args=args, mean_over=mean_over, temperature=self.temperature)


Recipe = Callable[[Run, Any], Iterator[Metrics]]
