"""The forms in which a user's estimator may return advantages."""

from typing import Any

import numpy as np

from suite.batch.groups import Array
from suite.common.errors import RunError


def checked_advantages(returned: Any, rewards: Array, lengths: Array, name: str) -> list[Array]:
    """For each completion, one number or one per token. NaN becomes 0 where the reward is missing too."""
    advantages = _per_completion(returned, lengths)
    if advantages is None:
        shape = getattr(returned, "shape", None)
        found = f"{returned!r:.200}" if shape is None else f"an array of shape {tuple(shape)}"
        forms = f"an array of the shape of `rewards`, {rewards.shape}, or an array per completion with its `lengths`"
        raise RunError(f"{name} returned {found}. Return {forms}.")
    for index, (values, reward) in enumerate(zip(advantages, rewards.flat, strict=True)):
        if np.isnan(reward):
            advantages[index] = values = np.where(np.isnan(values), 0.0, values)
        if not np.isfinite(values).all():
            group = rewards[index // rewards.shape[1]].tolist()
            problem = f"{name} returned an advantage that is not finite, in a group with the rewards {group}"
            raise RunError(f"{problem}. Allow for groups of equal rewards, and for NaN, which marks a missing one.")
    return advantages


def _per_completion(returned: Any, lengths: Array) -> list[Array] | None:
    try:
        entries = list(returned)
        if len(entries) == len(lengths) and all(len(group) == lengths.shape[1] for group in entries):
            entries = [each for group in entries for each in group]  # it has a list per prompt
        elif any(np.ndim(each) != 1 for each in entries):
            return None
        arrays = [np.asarray(each, np.float64) for each in entries]
        fitting = all(each.shape in ((), (length,)) for each, length in zip(arrays, lengths.flat, strict=True))
    except (TypeError, ValueError):
        return None
    return arrays if fitting else None
