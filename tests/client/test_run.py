"""A recipe that is not among the built-in ones, on the public verbs alone."""

import numpy as np
import pytest

from suite import recipes
from suite.batch.groups import Group
from suite.losses.likelihood import CrossEntropy
from tests.support import parity, reward
from tests.support.harness import train


def test_rejection_sampling_trains_and_validates_by_one_page(tmp_path, tiny_model, monkeypatch):
    filtered = []

    def best_of_each_group(run, settings):
        def keep(rewards):
            filtered.append(run.training)
            return True

        for samples in run.rollouts(group_filter=keep):
            best = zip(samples.groups, samples.rewards.argmax(axis=1), strict=True)
            groups = [Group(group.prefix, [group.branches[index]]) for group, index in best]
            yield run.policy.train_step(groups, CrossEntropy())

    monkeypatch.setitem(recipes.TRAIN, "grpo", best_of_each_group)
    monkeypatch.setitem(recipes.VALIDATE, "grpo", best_of_each_group)
    trace = train(tmp_path, tiny_model(), recipe="grpo", beta=0, split_dataset_ratio=0.25)

    parity.assert_matches(trace, parity.sft_loss)
    assert filtered == [True] * 8 and trace.column("lag") == [0, 0]
    assert len(trace.column("eval_loss")) == len(trace.column("eval_reward")) == 2
    logged = np.array([row["reward"] for row in trace.completions]).reshape(2, 4, 4)
    assert trace.column("reward") == pytest.approx(logged.mean((1, 2)))
    trained = [reward.varied([group.branches[0].tokens.tolist() for group in groups]) for groups, _ in trace.steps]
    assert trained == logged.max(2).tolist()
