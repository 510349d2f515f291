"""Group relative policy optimisation, and its family."""

import itertools
from collections.abc import Iterator

import numpy as np

from suite.config.online import GrpoSettings, RewardedSettings
from suite.data.batch import Array, Example, Group, branches, scored_tokens
from suite.losses.policy import ClippedPolicyLoss, PolicyTargets
from suite.recipes.advantages import group_advantages, varies
from suite.recipes.rollouts import Rollout, sampled_logprobs
from suite.recipes.run import Run
from suite.telemetry.metrics import Mean, Metrics


def grpo(run: Run, settings: GrpoSettings) -> Iterator[Metrics]:
    """Sample a group per prompt; move towards the better samples of each group."""
    batches, size = iter(run.batches), settings.num_generations
    while steps := list(itertools.islice(batches, settings.steps_per_generation)):
        rollouts, rewards, sampling = _sample(run, settings, list(itertools.chain(*steps)))
        groups = [r.group(not (settings.overlong_filter and c.truncated) for c in r.completions) for r in rollouts]
        advantages, targets = _targets(run, settings, rollouts, groups, rewards, on_policy=len(steps) == 1)
        for start, stop in itertools.pairwise(np.cumsum([0, *map(len, steps)])):
            mine, lag = slice(start * size, stop * size), run.policy.version - rollouts[0].version
            loss = _loss(run, settings, groups[start:stop], scored_tokens(groups) / len(steps))
            metrics = run.policy.train_step(groups[start:stop], loss, PolicyTargets(*(t and t[mine] for t in targets)))
            yield metrics | sampling | {"zero_advantage_share": Mean.of(advantages[mine] == 0), "lag": lag}


def validate(run: Run, settings: RewardedSettings) -> Iterator[Metrics]:
    """A completion passes when its first reward is above 0."""
    for examples in run.batches:
        rollouts, scores, metrics = run.sample_and_reward(examples)
        if scores.first is not None:
            passed = scores.first.reshape(len(examples), -1) > 0
            metrics |= {"pass@1": Mean.of(passed.mean(1)), f"pass@{passed.shape[1]}": Mean.of(passed.any(1))}
        if "teacher" in settings.teachers:
            groups = [rollout.group() for rollout in rollouts]
            own, teacher = sampled_logprobs(rollouts, groups), run.teacher.logprobs(groups, run.temperature)
            metrics["teacher_kl"] = Mean.of(np.concatenate(own) - np.concatenate(teacher))
        yield metrics


def _sample(run: Run, settings: GrpoSettings, examples: list[Example]) -> tuple[list[Rollout], Array, Metrics]:
    """With `dynamic_sample`, groups of equal rewards make way for those of other prompts. The metrics are the first
    draw's, which no such choice has biased."""
    rollouts, scores, metrics = run.sample_and_reward(examples)
    rewards = scores.total.reshape(len(examples), -1).copy()
    for attempt in range(1, 1 + settings.max_resample_times * settings.dynamic_sample):
        if not (flat := [index for index, group in enumerate(rewards) if not varies(group)]):
            break
        others = [run.rows[int(row)] for row in run.random(attempt).randint(len(run.rows), size=len(examples))]
        fresh, scores, _ = run.sample_and_reward(others, attempt)
        useful = (pair for pair in zip(fresh, scores.total.reshape(len(others), -1), strict=True) if varies(pair[1]))
        for index, (rollout, group) in zip(flat, useful, strict=False):
            rollouts[index], rewards[index] = rollout, group
    return rollouts, rewards, metrics


def _targets(
    run: Run, settings: GrpoSettings, rollouts: list[Rollout], groups: list[Group], rewards: Array, on_policy: bool
) -> tuple[Array, list[list[Array] | None]]:
    """Each completion's advantage, and the fields of PolicyTargets for all the completions."""
    reference = run.reference.logprobs(groups, run.temperature) if settings.beta else None
    teacher = run.teacher.logprobs(groups, run.temperature) if settings.teacher_model else None
    in_reward = reference if settings.kl_in_reward else None
    old = run.policy.logprobs(groups, run.temperature) if in_reward or not on_policy else None
    if old and in_reward:
        drift = np.array([(own - other).sum() for own, other in zip(old, in_reward, strict=True)])
        rewards = rewards - settings.beta * drift.reshape(rewards.shape)
    advantages = group_advantages(rewards, settings.advantage_estimator, settings.scale_rewards).flatten()
    per_token = [np.full(tail.scored.sum(), value) for tail, value in zip(branches(groups), advantages, strict=True)]
    return advantages, [per_token, sampled_logprobs(rollouts, groups), old, reference, teacher]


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
        correction=settings.rollout_importance_sampling_mode,
        correction_limit=settings.rollout_importance_sampling_threshold,
        tokens=tokens.get(settings.loss_type, mean_step_tokens),
    )
