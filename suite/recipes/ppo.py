"""Proximal policy optimisation, with a critic."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from suite.batch.groups import scored_tokens
from suite.client.run import Run
from suite.common.metrics import Mean, Metrics
from suite.config.online import PpoSettings
from suite.losses.advantages import advantages_and_returns, log_ratios, token_rewards, whiten
from suite.losses.policy import ClippedPolicyLoss, ClippedValueLoss, PolicyTargets, ValueTargets


def ppo(run: Run, settings: PpoSettings) -> Iterator[Metrics]:
    """Move towards the tokens that turned out better than the critic expected, and correct the critic."""
    epochs = settings.num_ppo_epochs
    for samples in run.rollouts(mask_unscored=True):
        groups = samples.groups
        values = run.critic.values(groups)
        reference = run.reference.logprobs(groups, temperature=run.temperature) if settings.uses_reference else None
        old = run.policy.logprobs(groups, temperature=run.temperature) if reference or epochs > 1 else None

        kl = log_ratios(old, reference) if old and reference else [np.zeros_like(each) for each in values]
        rewards = token_rewards(samples.rewards, kl=kl, weight=settings.kl_coef)
        advantages, returns = advantages_and_returns(rewards, values, gamma=settings.gamma, lam=settings.lam)
        advantages = whiten(advantages)

        value_loss = ClippedValueLoss(clip=settings.cliprange_value, weight=settings.vf_coef)
        critic = run.critic.train_step(groups, value_loss, ValueTargets(returns=returns, old=values), updates=epochs)

        loss = ClippedPolicyLoss(
            temperature=run.temperature,
            low=1 - settings.cliprange,
            high=1 + settings.cliprange,
            entropy_weight=settings.entropy_coef,
            correction=run.sampler_correction,
            correction_limit=settings.rollout_importance_sampling_threshold,
            tokens=scored_tokens(groups),
        )
        targets = PolicyTargets(advantages=advantages, sampler=samples.sampler_logprobs, old=old)
        if settings.policy_loss:  # the built-in loss has no KL term here
            targets = replace(targets, reference=reference)
        metrics = run.policy.train_step(groups, run.policy_loss(loss), targets, updates=epochs)

        metrics["zero_advantage_share"] = Mean.of([not each.any() for each in advantages])
        metrics |= {f"value_{name}": critic[name] for name in ("loss", "grad_norm", "clip_fraction")}
        if reference:
            metrics["kl"] = Mean.of(np.concatenate(kl))
        yield metrics
