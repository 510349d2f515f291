"""Generalised knowledge distillation."""

import dataclasses
from collections.abc import Iterator
from functools import partial

import numpy as np
from msgspec.structs import replace

from suite.batch.groups import Example, Group
from suite.client.run import PromptBatch, Run, Samples
from suite.common.metrics import Metrics
from suite.config.online import GkdSettings
from suite.losses.distillation import DistillationLoss


@dataclasses.dataclass(frozen=True)
class _Answers:
    groups: list[Group]
    samples: Samples | None = None
    own: bool = False  # the student's


def gkd(run: Run, settings: GkdSettings) -> Iterator[Metrics]:
    """Match the teacher's distribution at each token of answers from the student, the teacher or the rows."""
    for answers, states in run.prepared(partial(_answers, run, settings), lambda a: (a, run.teacher_states(a.groups))):
        sampling = run.use(answers.samples) if answers.samples else {}
        sft_weight = 0 if answers.own else settings.sft_alpha
        loss = DistillationLoss(settings.beta, run.temperature, settings.gkd_logits_topk, sft_weight)
        metrics = run.policy.train_step(answers.groups, loss, states)
        yield metrics | sampling | ({"on_policy": int(answers.own)} if run.policy.training else {})


def _answers(run: Run, settings: GkdSettings, draw: PromptBatch) -> _Answers:
    # Validation takes the answers that do not change as the student learns, where there are any.
    own = run.random(draw, 0).rand() < settings.lmbda if run.policy.training else settings.lmbda == 1
    if not (own or settings.seq_kd):
        return _Answers([example.group for example in draw.examples])
    prompts = dataclasses.replace(draw, examples=[_prompt(run, example) for example in draw.examples])
    samples = run.sample(prompts, "policy" if own else "teacher")
    return _Answers([rollout.group() for rollout in samples.rollouts], samples, own)


def _prompt(run: Run, example: Example) -> Example:
    """A conversation up to its last trained answer."""
    if not example.group.branches:
        return example
    (chat,) = example.group.branches
    start = np.flatnonzero(chat.scored[1:] & ~chat.scored[:-1])[-1] + 1
    prefix = chat.tokens[:start]
    return replace(example, group=Group(prefix, []), prompt=run.tokenizer.spell(prefix.tolist()))
