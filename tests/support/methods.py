"""Hooks and recipes as a user would write them."""

import json
import random
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F


def clipped(logprobs, old_logprobs, advantages, args, log_metric):
    ratio = (logprobs - old_logprobs).exp()
    log_metric("gap", (ratio - 1).abs().mean())
    log_metric("tokens_gap", (ratio - 1).abs())
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - args["epsilon"], 1 + args["epsilon"]) * advantages)


def by_sequence(logprobs, entropy, advantages, sequence, lengths, step):
    """Not linear in a completion's mean log-probability, and not flat where the advantages are 0."""
    means = logprobs.new_zeros(len(lengths)).index_add(0, sequence, logprobs) / lengths
    return (advantages - 0.1 * step) * torch.tanh(means / 4)[sequence] - 0.2 * entropy.square()


def rising(rewards, rewards_by_name, lengths, rows, state, log_metric):
    """Per token, against a running baseline."""
    assert np.array_equal(rewards_by_name["varied"], rewards) and all(row["answer"] and row["prompt"] for row in rows)
    state["baseline"] = 0.5 * state.get("baseline", 0) + 0.5 * rewards.mean()
    log_metric("baseline", state["baseline"])
    return [
        (reward - state["baseline"]) * np.arange(1, n + 1) for reward, n in zip(rewards.flat, lengths.flat, strict=True)
    ]


def short_answers(row):
    return len(row["answer"]) < 12


class Bandit:
    """Its choice depends on every reward so far, and on its own random numbers."""

    def __init__(self, rows, args):
        self.random, self.scores, self.calls, self.log = random.Random(0), np.ones(len(rows)), [], Path(args["log"])

    def choose(self, step, count, rows):
        self.calls.append(["choose", step])
        return self.random.choices(range(len(rows)), self.scores, k=count)

    def observe(self, numbers, rewards, step, rows, log_metric):
        self.calls.append(["observe", step, [rows[number]["answer"] for number in numbers]])
        self.scores[numbers] += 10 * rewards.mean(1)
        self.log.write_text(json.dumps(self.calls))
        log_metric("score", self.scores.sum())

    def state_dict(self):
        return {"random": self.random.getstate()[1], "scores": self.scores, "calls": self.calls}

    def load_state_dict(self, state):
        self.random.setstate((3, tuple(state["random"]), None))
        self.scores, self.calls = np.array(state["scores"]), state["calls"]


def simpo_loss(logprobs, sequence, lengths, scale, args):
    means = logprobs.new_zeros(len(lengths)).index_add(0, sequence, logprobs) / lengths * scale
    return -F.logsigmoid(means[0::2] - means[1::2] - args["margin"])


def simpo(run):
    loss = run.custom_loss(simpo_loss, mean_over="groups")
    for batch in run.batches():
        yield run.policy.train_step(batch.groups, loss, {"scale": [2.0] * 2 * len(batch)})
