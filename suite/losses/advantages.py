"""From rewards to advantages. NaN marks an unscored completion: it stays out of every statistic, and gets 0."""

import numpy as np

from suite.batch.groups import Array

_EPSILON = 1e-4


def varies(rewards: Array) -> bool:
    """Whether the scored ones differ, so that there is something to learn."""
    return len(np.unique(rewards[~np.isnan(rewards)])) > 1


def group_advantages(rewards: Array, estimator: str = "grpo", scale: str = "group") -> Array:
    """`rewards` is [prompts, completions]. Equal rewards give exactly 0, whatever their mean rounds to."""
    centred = np.where(np.isnan(rewards), np.nan, 0.0)
    for group, out in zip(rewards, centred, strict=True):
        if varies(group):
            known = np.sum(~np.isnan(group))
            out += (group - np.nanmean(group)) * (known / (known - 1) if estimator == "rloo" else 1)
    spread = centred if estimator == "reinforce_plus_plus" else rewards
    if scale == "group":
        centred /= np.array([[_deviation(group)] for group in spread]) + _EPSILON
    elif scale == "batch":
        centred /= _deviation(spread) + _EPSILON
    return np.nan_to_num(centred)


def log_ratios(logprobs: list[Array], others: list[Array]) -> list[Array]:
    """Per token. On samples of the first model, their mean estimates its KL divergence from the other."""
    return list(map(np.subtract, logprobs, others))


def penalise(rewards: Array, *, kl: list[Array], weight: float) -> Array:
    """Each completion's reward, less `weight` times the sum of its tokens' `kl`."""
    return rewards - weight * np.array([each.sum() for each in kl]).reshape(rewards.shape)


def token_rewards(rewards: Array, *, kl: list[Array], weight: float) -> list[Array]:
    """Each token pays `weight` times its `kl`, and a completion's reward lands on its last token."""
    earned = [-(weight * each).astype(np.float64) for each in kl]
    for tokens, reward in zip(earned, rewards.flat, strict=True):
        tokens[-1:] += reward
    return earned


def advantages_and_returns(
    rewards: list[Array], values: list[Array], *, gamma: float, lam: float
) -> tuple[list[Array], list[Array]]:
    """Per token, by generalised advantage estimation."""
    advantages = [_gae(*completion, gamma, lam) for completion in zip(rewards, values, strict=True)]
    return advantages, list(map(np.add, advantages, values))


def _gae(rewards: Array, values: Array, gamma: float, lam: float) -> Array:
    """Along one completion, after whose last token nothing more is earned."""
    errors = (rewards + gamma * np.append(values[1:], 0) - values).tolist()
    for place in reversed(range(len(errors) - 1)):
        errors[place] += gamma * lam * errors[place + 1]
    return np.array(errors)


def whiten(advantages: list[Array]) -> list[Array]:
    """To mean 0 and deviation 1 over all the batch's tokens."""
    together = np.concatenate(advantages)
    if not varies(together):
        return [np.zeros_like(each) for each in advantages]
    return [(each - together.mean()) / np.sqrt(together.var(ddof=1) + 1e-8) for each in advantages]


def _deviation(values: Array) -> float:
    return float(np.nanstd(values, ddof=1)) if varies(values) else 0.0
