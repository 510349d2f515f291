"""A reward function gets lists with one entry per completion, and returns one number for each."""

import re


def short_answer(completions, answer, **other_columns):
    """0 unless the last number is the right one; then 0.5, plus up to 0.5 for saying nothing else."""
    rewards = []
    for completion, right in zip(completions, answer, strict=True):
        reply = completion[-1]["content"].strip()
        is_right = re.findall(r"-?\d+(?:\.\d+)?", reply)[-1:] == [right]
        rewards.append(0.5 + 0.5 * len(right) / len(reply) if is_right else 0.0)
    return rewards
