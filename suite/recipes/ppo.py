"""Proximal policy optimisation, with a critic."""

from collections.abc import Iterator

import numpy as np

from suite.batch.groups import Array, scored_tokens
from suite.client.rollouts import sampled_logprobs
from suite.client.run import Run
from suite.common.metrics import Mean, Metrics
from suite.config.online import PpoSettings
from suite.losses.loss import HeadSpec
from suite.losses.policy import ClippedPolicyLoss, ClippedValueLoss, PolicyTargets, ValueTargets
from suite.recipes.advantages import generalized_advantages, whiten


def ppo(run: Run, settings: PpoSettings) -> Iterator[Metrics]:
    """Move towards the tokens that turned out better than the critic expected, and correct the critic."""
    epochs, value_loss = settings.num_ppo_epochs, ClippedValueLoss(settings.cliprange_value, settings.vf_coef)
    for samples in run.prepared(run.sample, run.reward):
        rollouts, scored, sampling = samples.rollouts, ~np.isnan(samples.rewards), run.use(samples)
        groups = [rollout.group(flags) for rollout, flags in zip(rollouts, scored, strict=True)]
        values = run.critic.read(groups, HeadSpec("values"))
        reference = run.reference.logprobs(groups, run.temperature) if settings.kl_coef else None
        old = run.policy.logprobs(groups, run.temperature) if reference or epochs > 1 else None

        drifts = list(map(np.subtract, old, reference)) if old and reference else list(map(np.zeros_like, values))
        rewards = map(token_rewards, samples.rewards.flat, (settings.kl_coef * drift for drift in drifts))
        gains = [
            generalized_advantages(r, v, settings.gamma, settings.lam) for r, v in zip(rewards, values, strict=True)
        ]
        advantages, returns = whiten(gains), list(map(np.add, gains, values))

        loss = ClippedPolicyLoss(
            temperature=run.temperature,
            low=1 - settings.cliprange,
            high=1 + settings.cliprange,
            correction=run.policy.config.correction,
            correction_limit=settings.rollout_importance_sampling_threshold,
            tokens=scored_tokens(groups),
        )
        critic = run.critic.train_step(groups, value_loss, ValueTargets(returns, values), epochs)
        policy = run.policy.train_step(
            groups, loss, PolicyTargets(advantages, sampled_logprobs(rollouts, groups), old), epochs
        )
        extra: Metrics = {"zero_advantage_share": Mean.of([not each.any() for each in advantages])}
        extra |= {f"value_{name}": critic[name] for name in ("loss", "grad_norm", "clip_fraction")}
        yield policy | sampling | extra | ({"kl": Mean.of(np.concatenate(drifts))} if reference else {})


def token_rewards(score: float, penalties: Array) -> Array:
    """The score lands on the last generated token."""
    rewards = -penalties.astype(np.float64)
    rewards[-1:] += score
    return rewards
