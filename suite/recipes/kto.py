"""Kahneman-Tversky optimisation, from answers that are each marked good or bad."""

from collections.abc import Iterator

from suite.batch.groups import Example, Group
from suite.client.run import Run
from suite.common.metrics import Mean, Metrics
from suite.config.recipes import KtoSettings
from suite.losses.preference import KtoLoss, KtoTargets


def kto(run: Run, settings: KtoSettings) -> Iterator[Metrics]:
    """Move good answers above, and bad ones below, the policy's drift on answers to other prompts."""
    for examples in run.batches:
        groups, baseline = [example.group for example in examples], 0.0
        if others := mismatched(examples):
            drift = run.policy.sequence_logprobs(others) - run.reference.sequence_logprobs(others)
            baseline = max(0.0, float(drift.mean()))
        loss = KtoLoss(settings.beta, baseline, settings.desirable_weight, settings.undesirable_weight)
        targets = KtoTargets(run.reference.logprobs(groups), [example.labels[0] for example in examples])
        yield run.policy.train_step(groups, loss, targets) | {"kl": Mean(baseline * len(groups), len(groups))}


def mismatched(examples: list[Example]) -> list[Group]:
    """Each prompt with the answer of the row before it, unless that is the same row."""
    before = [examples[-1], *examples[:-1]]
    return [
        Group(example.group.prefix, other.group.branches)
        for example, other in zip(examples, before, strict=True)
        if _tokens(example.group) != _tokens(other.group)  # rows on one line of a file share their `source`
    ]


def _tokens(group: Group) -> list[int]:
    return [*group.prefix.tolist(), *group.branches[0].tokens.tolist()]
