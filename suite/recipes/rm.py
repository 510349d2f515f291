"""A reward model: one score per conversation, trained on preference pairs."""

from collections.abc import Iterator

from suite.batch.groups import per_sequence
from suite.client.run import Run
from suite.common.metrics import Metrics
from suite.config.recipes import RewardModelSettings
from suite.losses.preference import RewardModelLoss, RewardModelTargets


def rm(run: Run, settings: RewardModelSettings) -> Iterator[Metrics]:
    loss = RewardModelLoss(centering=settings.center_rewards_coefficient)
    for batch in run.batches():
        targets = RewardModelTargets(margin=per_sequence(batch.groups, batch.labels))
        yield run.policy.train_step(batch.groups, loss, targets)
