"""Group relative policy optimisation, and its family."""

import dataclasses
from collections.abc import Iterator
from functools import partial

import numpy as np

from suite.batch.groups import Array, Group, branches, scored_tokens
from suite.client.rollouts import sampled_logprobs
from suite.client.run import PromptBatch, Run, Samples
from suite.common.metrics import Mean, Metrics
from suite.config.online import GrpoSettings, RewardedSettings
from suite.losses.policy import ClippedPolicyLoss, PolicyTargets
from suite.recipes.advantages import group_advantages, varies

PerToken = list[Array] | None  # for each completion


def grpo(run: Run, settings: GrpoSettings) -> Iterator[Metrics]:
    """Sample a group per prompt; move towards the better samples of each group."""
    rows, size = run.policy.config.rows_per_step, settings.num_generations
    for samples, groups, teacher in run.prepared(partial(_sample, run, settings), partial(_judge, run, settings)):
        starts = range(0, len(groups), rows)
        advantages, targets = _targets(run, settings, samples, groups, teacher, one_step=len(starts) == 1)
        for start in starts:
            prompts, mine = slice(start, start + rows), slice(start * size, (start + rows) * size)
            loss = _loss(run, settings, groups[prompts], scored_tokens(groups) / len(starts))
            sampling = run.use(samples, prompts) | {"zero_advantage_share": Mean.of(advantages[mine] == 0)}
            yield (
                run.policy.train_step(groups[prompts], loss, PolicyTargets(*(t and t[mine] for t in targets)))
                | sampling
            )


def validate(run: Run, settings: RewardedSettings) -> Iterator[Metrics]:
    """A completion passes when its first reward is above 0."""
    for samples in run.prepared(run.sample, run.reward):
        metrics = run.use(samples)
        if samples.scores and samples.scores.first is not None:
            passed = samples.scores.first.reshape(len(samples.rollouts), -1) > 0
            metrics |= {"pass@1": Mean.of(passed.mean(1)), f"pass@{passed.shape[1]}": Mean.of(passed.any(1))}
        if "teacher" in settings.teachers:
            groups = [rollout.group() for rollout in samples.rollouts]
            own, teacher = sampled_logprobs(samples.rollouts, groups), run.teacher.logprobs(groups, run.temperature)
            metrics["teacher_kl"] = Mean.of(np.concatenate(own) - np.concatenate(teacher))
        yield metrics


def _sample(run: Run, settings: GrpoSettings, draw: PromptBatch) -> Samples:
    """With `dynamic_sample`, groups of equal rewards make way for those of other prompts. The metrics are the first
    draw's, which no such choice has biased."""
    samples = run.sample(draw)
    for attempt in range(1, 1 + settings.max_resample_times * settings.dynamic_sample):
        if not (flat := [index for index, group in enumerate(run.reward(samples).rewards) if not varies(group)]):
            break
        others = [
            run.rows[int(row)] for row in run.random(draw, attempt).randint(len(run.rows), size=len(draw.examples))
        ]
        fresh = run.reward(run.sample(dataclasses.replace(draw, examples=others), attempt=attempt))
        useful = (pair for pair in zip(fresh.rollouts, fresh.rewards, strict=True) if varies(pair[1]))
        for index, (rollout, group) in zip(flat, useful, strict=False):
            samples.rollouts[index], samples.rewards[index] = rollout, group
    return samples


def _judge(run: Run, settings: GrpoSettings, samples: Samples) -> tuple[Samples, list[Group], PerToken]:
    """The rewards, the groups to train on, and the teacher's log-probabilities."""
    groups = [r.group(not (settings.overlong_filter and e.truncated) for e in r.episodes) for r in samples.rollouts]
    return (
        run.reward(samples),
        groups,
        run.teacher.logprobs(groups, run.temperature) if settings.teacher_model else None,
    )


def _targets(
    run: Run, settings: GrpoSettings, samples: Samples, groups: list[Group], teacher: PerToken, one_step: bool
) -> tuple[Array, list[PerToken]]:
    """Each completion's advantage, and the fields of PolicyTargets for all the completions."""
    reference = run.reference.logprobs(groups, run.temperature) if settings.beta else None
    in_reward, rewards = reference if settings.kl_in_reward else None, samples.rewards
    old = run.policy.logprobs(groups, run.temperature) if in_reward or not one_step else None
    if old and in_reward:
        drift = np.array([(own - other).sum() for own, other in zip(old, in_reward, strict=True)])
        rewards = rewards - settings.beta * drift.reshape(rewards.shape)
    advantages = group_advantages(rewards, settings.advantage_estimator, settings.scale_rewards).flatten()
    per_token = [np.full(tail.scored.sum(), value) for tail, value in zip(branches(groups), advantages, strict=True)]
    return advantages, [per_token, sampled_logprobs(samples.rollouts, groups), old, reference, teacher]


def _loss(run: Run, settings: GrpoSettings, groups: list[Group], mean_step_tokens: float) -> ClippedPolicyLoss:
    assert run.policy.config.sampling
    tokens = {
        "grpo": None,
        "bnpo": scored_tokens(groups),
        "dr_grpo": len(branches(groups)) * run.policy.config.sampling.max_completion_length,
    }
    cispo, high = settings.loss_type == "cispo", settings.epsilon_high or settings.epsilon
    return ClippedPolicyLoss(
        temperature=run.temperature,
        low=1 - settings.epsilon,
        high=high if cispo else 1 + high,
        beta=0 if settings.kl_in_reward else settings.beta,
        teacher_weight=settings.teacher_kl_coef,
        cispo=cispo,
        level=settings.importance_sampling_level,
        correction=run.policy.config.correction,
        correction_limit=settings.rollout_importance_sampling_threshold,
        tokens=tokens.get(settings.loss_type, mean_step_tokens),
    )
