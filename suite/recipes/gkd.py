"""Generalised knowledge distillation."""

from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from suite.config.online import GkdSettings
from suite.data.batch import Example, Group
from suite.losses.distillation import DistillationLoss
from suite.recipes.run import Run
from suite.telemetry.metrics import Metrics


def gkd(run: Run, settings: GkdSettings) -> Iterator[Metrics]:
    """Match the teacher's distribution at each token of answers from the student, the teacher or the rows."""
    for examples in run.batches:
        # Validation takes the answers that do not change as the student learns, where there are any.
        own = run.random(0).rand() < settings.lmbda if run.policy.training else settings.lmbda == 1
        groups, sampling = [example.group for example in examples], Metrics()
        if own or settings.seq_kd:
            prompts = [_prompt(run, example) for example in examples]
            rollouts, sampling = run.sample(prompts, "policy" if own else "teacher")
            groups = [rollout.group() for rollout in rollouts]
        sft_weight = 0 if own else settings.sft_alpha
        loss = DistillationLoss(settings.beta, run.temperature, settings.gkd_logits_topk, sft_weight)
        metrics = run.policy.train_step(groups, loss, run.teacher.states(groups))
        yield metrics | sampling | ({"on_policy": int(own)} if run.policy.training else {})


def _prompt(run: Run, example: Example) -> Example:
    """A conversation up to its last trained answer."""
    if not example.group.branches:
        return example
    (chat,) = example.group.branches
    start = np.flatnonzero(chat.scored[1:] & ~chat.scored[:-1])[-1] + 1
    prefix = chat.tokens[:start]
    return replace(example, group=Group(prefix, []), prompt=run.tokenizer.spell(prefix.tolist()))
