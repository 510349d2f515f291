"""Generalised knowledge distillation."""

from collections.abc import Iterator

from suite.client.run import Run
from suite.common.metrics import Metrics
from suite.config.online import GkdSettings
from suite.losses.distillation import DistillationLoss


def gkd(run: Run, settings: GkdSettings) -> Iterator[Metrics]:
    """Match the teacher's distribution at each token of answers from the student, the teacher or the rows."""
    policy_share = settings.lmbda
    if not run.training and policy_share < 1:
        policy_share = 0  # validate on answers that do not change as the student learns

    for answers in run.answers(policy_share=policy_share, others_from="teacher" if settings.seq_kd else "rows"):
        on_policy = answers.author == "policy"
        loss = DistillationLoss(
            beta=settings.beta,
            temperature=run.temperature,
            top_k=settings.gkd_logits_topk,
            sft_weight=0 if on_policy else settings.sft_alpha,
        )
        metrics = run.policy.train_step(answers.groups, loss, answers.teacher_states)
        if run.training:
            metrics["on_policy"] = int(on_policy)
        yield metrics
