"""Direct preference optimisation."""

from collections.abc import Iterator

from suite.client.run import Run
from suite.common.metrics import Metrics
from suite.config.recipes import DpoSettings
from suite.losses.preference import DpoLoss, DpoTargets


def dpo(run: Run, settings: DpoSettings) -> Iterator[Metrics]:
    """Raise the chosen answer against the rejected one, both measured from the reference."""
    for batch in run.batches():
        pairs = batch.groups
        reference = None if settings.reference_free else run.reference.logprobs(pairs)
        chosen_tokens = sum(int(pair.branches[0].scored.sum()) for pair in pairs)
        loss = DpoLoss(
            kind=settings.loss_type,
            beta=settings.beta,
            label_smoothing=settings.label_smoothing,
            # The added SFT loss is a mean over the chosen tokens, while the step is divided by its pairs.
            sft_weight=settings.rpo_alpha * len(pairs) / chosen_tokens,
        )
        yield run.policy.train_step(pairs, loss, DpoTargets(reference=reference))
