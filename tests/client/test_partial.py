"""Whole runs with `partial_rollouts`."""

import copy
import os
import signal
from unittest import mock

import numpy as np
import pytest
import torch

from suite.checkpoint.checkpoints import Checkpoints
from suite.client.feed import Feed
from suite.client.models import Policy
from suite.common.errors import ConfigError
from tests.client.test_episodes import ENVIRONMENT
from tests.client.test_lag import GKD, load
from tests.recipes import test_gkd
from tests.support import parity, reward, tiny
from tests.support.harness import read_lines, train

PARTIAL = dict(
    recipe="grpo", partial_rollouts=True, max_lag=2, rollout={"gpus": 1}, beta=0, global_batch_size=8,
    max_completion_length=60, max_tokens_per_microbatch=512, probes=["tests.support.slow_sampler"],
)  # fmt: skip


def train_recording_samples(*arguments, **settings):
    batches, original = [], Feed._samples
    with mock.patch.object(Feed, "_samples", lambda *given: batches.append(original(*given)) or batches[-1]):
        return train(*arguments, **settings), batches


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({}, id="one-turn", marks=pytest.mark.slow),
        pytest.param(ENVIRONMENT | {"max_turns": 3}, id="episodes", marks=pytest.mark.slow),
        pytest.param({"replica_failover": False, "rollout": {"gpus": 2}}, id="broadcast", marks=pytest.mark.thorough),
    ],
)
def test_the_loss_corrects_each_token_for_the_weights_that_drew_it(tmp_path, tiny_model, settings):
    trace, batches = train_recording_samples(tmp_path, tiny_model(), train_iters=6, **PARTIAL | settings)
    versions = []

    def corrected(model, start, trace, step):
        versions.append(copy.deepcopy(model))
        samples = batches[step - 1]
        rewards = torch.tensor(samples.rewards, dtype=torch.float32)
        advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).flatten()
        with torch.no_grad():
            by_version = [parity.logprobs(each, samples.groups, 0.7) for each in versions]
        losses = []
        for number, own in enumerate(parity.logprobs(model, samples.groups, 0.7)):
            drawn_by = enumerate(samples.sampler_versions[number])
            sampled = torch.stack([by_version[version][number][place] for place, version in drawn_by])
            np.testing.assert_allclose(samples.sampler_logprobs[number], sampled, atol=1e-4)
            weights = (own.detach() - sampled).exp().clamp(max=2)
            losses.append(-(weights * (own - own.detach()).exp()).mean() * advantages[number])
        return torch.stack(losses).mean()

    parity.assert_matches(trace, corrected)
    assert any(len(set(each)) > 1 for samples in batches for each in samples.sampler_versions), "some span an update"
    oldest = [min(map(min, samples.sampler_versions)) for samples in batches]
    assert trace.column("lag") == [step - version for step, version in enumerate(oldest)]
    assert max(trace.column("lag")) <= 2 and set(trace.column("rollout_replicas")) == {
        trace.config.pool("rollout").gpus
    }


@pytest.mark.slow
def test_a_resume_trains_the_prompts_that_were_overtaken_and_no_other_twice(tmp_path, tiny_model, monkeypatch):
    original, killed = Policy.train_step, []

    def disturbed(policy, *arguments):
        last = Checkpoints(tmp_path / "run").latest()
        if last and last.progress.overtaken and not killed:
            killed.append(policy._ranks.workers.of("train")[0].process.pid)
            os.kill(killed[0], signal.SIGKILL)
        return original(policy, *arguments)

    monkeypatch.setattr(Policy, "train_step", disturbed)
    settings = dict(max_lag=3, train_iters=8, save_steps=1, max_restarts=1, async_save=False, tensors=False)
    trace = train(tmp_path, tiny_model(), **PARTIAL | settings)
    rows, prompts = [row["messages"] for row in read_lines(tmp_path / "rows.jsonl")], trace.completions[::4]
    assert killed and [row["prompt"] for row in prompts] != rows
    assert sorted(str(row["prompt"]) for row in prompts) == sorted(map(str, rows))


@pytest.mark.slow
def test_dropped_groups_are_replaced_while_others_go_on_and_validation_uses_the_present_weights(tmp_path, tiny_model):
    (tmp_path / "mine.py").write_text("def keep(row): return len(row['answer']) > 1")
    settings = dict(
        group_filter=f"{tmp_path}/mine.py:keep", max_resample_times=9, split_dataset_ratio=0.2, eval_steps=2
    )
    trace, batches = train_recording_samples(tmp_path, tiny_model(), tensors=False, train_iters=4, **PARTIAL | settings)
    assert max(trace.column("filtered_share")) > 0 and len(trace.column("eval_reward")) == 3
    trained = [group for groups, _ in trace.steps for group in groups]
    answers = {str(row["messages"]): row["answer"] for row in read_lines(tmp_path / "rows.jsonl")}
    assert all(len(answers[str(row["prompt"])]) > 1 for row in trace.completions)
    rewards = [each for group in trained for each in reward.varied([tail.tokens.tolist() for tail in group.branches])]
    assert [row["reward"] for row in trace.completions] == pytest.approx(rewards)
    assert {int(version) for each in batches[-1].sampler_versions for version in each} == {4}


@pytest.mark.slow
def test_distillation_takes_partial_rollouts(tmp_path, tiny_model):
    settings = {key: PARTIAL[key] for key in ("partial_rollouts", "max_lag", "rollout", "probes")}
    rows = tiny.write_rows(tmp_path / "rows.jsonl", "grpo")
    teacher = tiny_model(**test_gkd.TEACHER)
    trace = train(tmp_path, tiny_model(), recipe="gkd", lmbda=1, teacher_model=teacher, dataset=rows, **settings)
    parity.assert_matches(trace, test_gkd.trl_loss)


LAG = dict(partial_rollouts=True, max_lag=1, rollout={"gpus": 1})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(partial_rollouts=True), "Set `max_lag` to 1 or more"),
        (LAG | dict(curriculum="a.py:C"), "a `curriculum` cannot choose"),
        (LAG | GKD, "Set `lmbda: 1`"),
        (LAG | GKD | dict(lmbda=1, colocate_groups=[["rollout", "teacher"]]), "Give it other GPUs"),
    ],
)
def test_refusals(tmp_path, settings, message):
    with pytest.raises(ConfigError, match=message):
        load(tmp_path, **settings)
