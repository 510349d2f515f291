"""A whole recipe: sample, keep the best completion of each prompt if it is good enough, and fine-tune on those."""

import numpy as np

from hetsuite import CrossEntropy, Run


def rejection_sampling(run: Run, args, log_metric):
    for samples in run.rollouts():
        rewards = np.nan_to_num(samples.rewards, nan=-np.inf)
        best = np.arange(rewards.shape[1]) == rewards.argmax(axis=1, keepdims=True)
        accepted = best & (rewards >= args["min_reward"]) & ~samples.truncated
        log_metric("accepted_share", accepted.any(axis=1))
        yield run.policy.train_step(samples.select(accepted), CrossEntropy())
