"""Kahneman-Tversky optimisation, from answers that are each marked good or bad."""

from collections.abc import Iterator

from suite.batch.groups import Group
from suite.client.run import Run
from suite.common.metrics import Mean, Metrics
from suite.config.recipes import KtoSettings
from suite.losses.preference import KtoLoss, KtoTargets


def kto(run: Run, settings: KtoSettings) -> Iterator[Metrics]:
    """Move good answers above, and bad ones below, the policy's drift on answers to other prompts."""
    for batch in run.batches():
        kl = 0.0
        if others := mismatched(batch.groups):
            drift = run.policy.sequence_logprobs(others) - run.reference.sequence_logprobs(others)
            kl = max(0.0, float(drift.mean()))
        loss = KtoLoss(
            beta=settings.beta,
            baseline=kl,
            desirable_weight=settings.desirable_weight,
            undesirable_weight=settings.undesirable_weight,
        )
        targets = KtoTargets(reference=run.reference.logprobs(batch.groups), desirable=batch.labels)
        metrics = run.policy.train_step(batch.groups, loss, targets)
        yield metrics | {"kl": Mean(total=kl * len(batch), size=len(batch))}


def mismatched(groups: list[Group]) -> list[Group]:
    """Each prompt with the answer of the row before it, unless that is the same row."""
    pairs = ((group, groups[index - 1]) for index, group in enumerate(groups))
    return [
        Group(group.prefix, other.branches, images=group.images + other.images)
        for group, other in pairs
        if _tokens(group) != _tokens(other)
    ]


def _tokens(group: Group) -> list[int]:
    return [*group.prefix.tolist(), *group.branches[0].tokens.tolist()]
