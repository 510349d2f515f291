"""One example of each hook. A hook names only the keywords that it needs."""

import numpy as np
import torch


def above_the_median(rewards):
    """`advantage_estimator`: 1 for the better half of each group, and -1 for the worse."""
    return np.sign(rewards - np.nanmedian(rewards, axis=1, keepdims=True))


def smooth_trust_region(logprobs, old_logprobs, advantages, args, log_metric):
    """`policy_loss`: a quadratic penalty keeps the ratio near 1, instead of a clip."""
    ratio = torch.exp(logprobs - old_logprobs)
    log_metric("ratio", ratio)
    return -ratio * advantages + advantages.abs() * (ratio - 1) ** 2 / (2 * args["width"])


def not_yet_solved(rewards):
    """`group_filter`: drop the prompts that the model always gets right."""
    return np.nanmin(rewards) < 0.5


class HardestFirst:
    """`curriculum`: draw a row more often the lower its last reward was."""

    def __init__(self, rows, seed):
        self.seed = seed
        self.last_reward = np.zeros(len(rows))

    def choose(self, step, count, rows):
        weights = np.exp(-3 * self.last_reward)
        return np.random.default_rng([self.seed, step]).choice(len(rows), count, p=weights / weights.sum())

    def observe(self, numbers, rewards, log_metric):
        self.last_reward[numbers] = np.nan_to_num(rewards).mean(axis=1)
        log_metric("solved_rows", (self.last_reward >= 0.5).mean())

    def state_dict(self):
        return {"last_reward": self.last_reward}

    def load_state_dict(self, state):
        self.last_reward = np.array(state["last_reward"])
