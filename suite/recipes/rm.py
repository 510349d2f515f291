"""A reward model: one score per conversation, trained on preference pairs."""

from collections.abc import Iterator

from suite.client.run import Run
from suite.common.metrics import Metrics
from suite.config.recipes import RewardModelSettings
from suite.losses.preference import RewardModelLoss, RewardModelTargets


def rm(run: Run, settings: RewardModelSettings) -> Iterator[Metrics]:
    loss = RewardModelLoss(settings.center_rewards_coefficient)
    for examples in run.batches:
        margins = [margin for example in examples for margin in (example.labels[0], 0.0)]
        yield run.policy.train_step([example.group for example in examples], loss, RewardModelTargets(margins))
