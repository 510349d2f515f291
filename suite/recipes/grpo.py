"""Group relative policy optimisation."""

from collections.abc import Iterator

import numpy as np

from suite.config.recipes import GrpoSettings
from suite.data.batch import Array
from suite.losses.policy import ClippedPolicyLoss, PolicyTargets
from suite.recipes.run import Run
from suite.telemetry.metrics import Mean, Metrics


def grpo(run: Run, settings: GrpoSettings) -> Iterator[Metrics]:
    """Sample a group per prompt; move towards the better samples of each group."""
    loss = ClippedPolicyLoss(
        run.temperature, settings.beta, settings.epsilon, settings.epsilon_high or settings.epsilon
    )
    for samples in run.rollouts():
        rewards = run.rewards(samples)
        advantages = group_advantages(rewards.total, settings.num_generations)
        targets = PolicyTargets(
            advantages=list(advantages),
            sampler=samples.logprobs,
            reference=run.reference.logprobs(samples.groups, run.temperature) if settings.beta else None,
        )
        extra: Metrics = {
            "zero_advantage_share": Mean.of(advantages == 0),
            "lag": run.policy.version - samples.version,
        }
        yield run.policy.train_step(samples.groups, loss, targets) | rewards.metrics | samples.metrics | extra


def validate(run: Run, settings: GrpoSettings) -> Iterator[Metrics]:
    for samples in run.rollouts():
        yield run.rewards(samples).metrics | samples.metrics


def group_advantages(rewards: Array, group_size: int) -> Array:
    """Each reward's z-score in its group. NaN marks an unscored completion: it is left out, and gets 0."""
    advantages = np.zeros(len(rewards))
    for group, out in zip(rewards.reshape(-1, group_size), advantages.reshape(-1, group_size), strict=True):
        known = ~np.isnan(group)
        if len(np.unique(group[known])) > 1:  # equal rewards get exactly 0, whatever their mean rounds to
            out[known] = (group[known] - group[known].mean()) / (group[known].std(ddof=1) + 1e-4)
    return advantages
