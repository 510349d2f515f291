"""Group relative policy optimisation, and its family."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from suite.batch.groups import Array, branches, scored_tokens
from suite.client.batches import Minibatch, Samples
from suite.client.run import Run
from suite.common.metrics import Mean, Metrics
from suite.config.online import GrpoSettings, RewardedSettings
from suite.losses.advantages import log_ratios, penalise, varies
from suite.losses.policy import ClippedPolicyLoss, PolicyTargets


def grpo(run: Run, settings: GrpoSettings) -> Iterator[Metrics]:
    """Sample a group per prompt; move towards the better samples of each group."""
    for samples in run.rollouts(
        group_filter=varies if settings.dynamic_sample else None,
        max_resamples=settings.max_resample_times,
        mask_truncated=settings.overlong_filter,
    ):
        rewards = samples.rewards
        reference = None
        if settings.uses_reference:
            reference = run.reference.logprobs(samples.groups, temperature=run.temperature)
        old = None  # for a single step, the old policy is the current one
        if len(samples.minibatches) > 1 or (reference and settings.kl_in_reward):
            old = run.policy.logprobs(samples.groups, temperature=run.temperature)
        if old and reference and settings.kl_in_reward:
            rewards = penalise(rewards, kl=log_ratios(old, reference), weight=settings.beta)

        advantages = run.advantages(samples, rewards)
        targets = PolicyTargets(
            advantages=samples.per_token(advantages),
            sampler=samples.sampler_logprobs,
            old=old,
            reference=reference,
            teacher=samples.teacher_logprobs,
        )
        for step in samples.minibatches:
            own = targets.select(step.completions)
            if settings.top_entropy_quantile < 1:
                entropies = run.policy.entropies(step.groups, temperature=run.temperature)
                own = replace(own, kept=_highest(entropies, share=settings.top_entropy_quantile))
            metrics = run.policy.train_step(step.groups, run.policy_loss(_loss(run, settings, samples, step)), own)
            yield metrics | {"zero_advantage_share": Mean.of([not each.any() for each in advantages[step.completions]])}


def _highest(entropies: list[Array], share: float) -> list[Array]:
    """The threshold is the whole step's, so it does not depend on the microbatches."""
    together = np.concatenate(entropies)
    threshold = np.quantile(together, 1 - share) if len(together) else 0
    return [each >= threshold for each in entropies]


def _loss(run: Run, settings: GrpoSettings, samples: Samples, step: Minibatch) -> ClippedPolicyLoss:
    tokens_per_step = sum(scored_tokens(each.groups) for each in samples.minibatches) / len(samples.minibatches)
    divisors = {
        "grpo": None,  # each completion's own length
        "sapo": None,
        "bnpo": scored_tokens(step.groups),
        "dr_grpo": len(branches(step.groups)) * run.max_completion_length,
        "dapo": tokens_per_step,
        "cispo": tokens_per_step,
    }
    cispo = settings.loss_type == "cispo"
    epsilon_high = settings.epsilon_high or settings.epsilon
    return ClippedPolicyLoss(
        temperature=run.temperature,
        low=1 - settings.epsilon,
        high=epsilon_high if cispo else 1 + epsilon_high,
        beta=0 if settings.kl_in_reward else settings.beta,
        teacher_weight=settings.teacher_kl_coef,
        entropy_weight=settings.entropy_coef,
        delta=settings.delta,
        sapo=(settings.tau_pos, settings.tau_neg) if settings.loss_type == "sapo" else None,
        cispo=cispo,
        level=settings.importance_sampling_level,
        correction=run.sampler_correction,
        correction_limit=settings.rollout_importance_sampling_threshold,
        tokens=divisors[settings.loss_type],
    )


def validate(run: Run, settings: RewardedSettings) -> Iterator[Metrics]:
    """Sample and score the validation prompts. The rewards and pass@k are logged with the samples."""
    for samples in run.rollouts():
        metrics: Metrics = {}
        if samples.teacher_logprobs:
            kl = log_ratios(samples.sampler_logprobs, samples.teacher_logprobs)
            metrics["teacher_kl"] = Mean.of(np.concatenate(kl))
        yield metrics
