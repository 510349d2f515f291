"""Sampling while the trainer trains."""

import copy
import os
import signal
import threading

import pytest
import torch

from suite.client.models import FrozenModel, Policy
from suite.common.errors import ConfigError, RunError
from suite.config.load import load_config
from tests.recipes import test_gkd
from tests.support import parity, reward, tiny
from tests.support.harness import read_lines, train, write_config

APART = dict(recipe="grpo", rollout={"gpus": 1}, beta=0, global_batch_size=8)


def test_the_loss_is_corrected_for_the_weights_that_sampled(tmp_path, tiny_model):
    trace = train(tmp_path, tiny_model(), max_lag=2, train_iters=4, split_dataset_ratio=0.2, eval_steps=1, **APART)
    assert trace.column("lag") == [0, 1, 2, 2] and len(trace.column("eval_reward")) == 5
    versions, capped = [], []

    def corrected(model, start, trace, step):
        versions.append(copy.deepcopy(model))
        groups = trace.steps[step - 1][0]
        rewards = torch.tensor([reward.varied([tail.tokens.tolist() for tail in group.branches]) for group in groups])
        advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).flatten()
        with torch.no_grad():
            sampled = parity.logprobs(versions[max(0, step - 3)], groups, 0.7)
        losses = []
        for own, old, advantage in zip(parity.logprobs(model, groups, 0.7), sampled, advantages, strict=True):
            weights = (own.detach() - old).exp()
            capped.extend((weights > 2).tolist())
            losses.append(-(weights.clamp(max=2) * (own - own.detach()).exp()).mean() * advantage)
        return torch.stack(losses).mean()

    parity.assert_matches(trace, corrected)
    assert any(capped)


@pytest.mark.slow
def test_a_resume_neither_skips_nor_repeats_a_prompt(tmp_path, tiny_model, monkeypatch):
    """The trainer is killed before step 6, when later batches are under way."""
    original, killed = Policy.train_step, []

    def disturbed(policy, *arguments):
        if policy.version == 5 and not killed:
            killed.append(policy._ranks.workers.of("train")[0].process.pid)
            os.kill(killed[0], signal.SIGKILL)
        return original(policy, *arguments)

    monkeypatch.setattr(Policy, "train_step", disturbed)
    settings = APART | dict(max_lag=3, steps_per_generation=2, train_iters=9, save_steps=4)
    trace = train(tmp_path, tiny_model(), tensors=False, max_restarts=1, async_save=False, **settings)
    assert trace.column("lag") == [0, 1, 2, 3, 0, 1, 2, 3, 2]
    rows = [row["messages"] for row in read_lines(tmp_path / "rows.jsonl")] * 2
    wanted = [(1 + index // 2, rows[index]) for index in range(18) for _ in range(4)]
    assert [(row["step"], row["prompt"]) for row in trace.completions] == wanted
    trained = [group.prefix.tolist() for groups, _ in trace.steps[:4] + trace.steps[-5:] for group in groups]
    assert trained == tiny.tokenizer().apply_chat_template(rows[:18], add_generation_prompt=True).input_ids


@pytest.mark.parametrize(
    "placement",
    [
        dict(teacher={"gpus": 1}),
        pytest.param(dict(colocate_groups=[["rollout", "teacher"]], sleep_level=1), marks=pytest.mark.slow),
        pytest.param({}, marks=pytest.mark.slow),
    ],
    ids=["apart", "rollout+teacher", "train+teacher"],
)
def test_the_teachers_pass_for_the_next_batch_runs_during_a_step(tmp_path, tiny_model, monkeypatch, placement):
    """Each step is held after the teacher's states have reached it, until those of the next step exist."""
    passes, states, deliver = threading.Semaphore(0), FrozenModel.states, Policy._deliver

    def counted(scorer, groups):
        result = states(scorer, groups)
        if threading.current_thread() is not threading.main_thread():
            passes.release()
        return result

    def held(policy, *arguments):
        deliver(policy, *arguments)
        for _ in range({0: 2, 1: 1}.get(policy.version, 0) * policy.training):
            assert passes.acquire(timeout=100)

    monkeypatch.setattr(FrozenModel, "states", counted)
    monkeypatch.setattr(Policy, "_deliver", held)
    settings = test_gkd.MIXED | dict(max_lag=1, rollout={"gpus": 1}, eval_steps=1) | placement
    trace = train(tmp_path, tiny_model(), teacher_model=tiny_model(**test_gkd.TEACHER), **settings)
    parity.assert_matches(trace, test_gkd.trl_loss)
    assert set(trace.column("on_policy")) == {0, 1} and max(trace.column("lag")) == 1


def test_rewards_overlap_with_training_and_their_failure_ends_the_run_and_its_threads(tmp_path, tiny_model):
    """The second batch's reward waits for the first step's row, so the step cannot have waited for it."""
    (tmp_path / "late.py").write_text(
        "import itertools, pathlib, time\ncalls = itertools.count()\n"
        "def late(completions):\n"
        "    if not next(calls):\n        return list(range(len(completions)))\n"
        f"    while not pathlib.Path('{tmp_path}/run/completions.jsonl').exists():\n        time.sleep(0.05)\n"
        "    return 'spoilt'\n"
    )
    settings = APART | dict(max_lag=1, train_iters=9, reward_funcs=f"{tmp_path}/late.py:late", reward_workers=1)
    with pytest.raises(RunError, match="returned 'spoilt'"):
        train(tmp_path, tiny_model(), tensors=False, **settings)
    assert not {thread.name for thread in threading.enumerate()} & {"sampling", "scoring", "episodes"}


def load(tmp_path, **settings):
    return load_config(write_config(tmp_path, "a/b", **{"recipe": "grpo"} | settings))


def test_the_correction_is_the_default_with_lag_or_vllm(tmp_path):
    lag = dict(max_lag=1, rollout={"gpus": 1})
    cases = [{}, lag, {"use_vllm": True}, lag | {"top_k": 5}, lag | {"rollout_importance_sampling_mode": "none"}]
    assert [load(tmp_path, **case).correction for case in cases] == [None, *["token_truncate"] * 2, None, None]


GKD = dict(recipe="gkd", teacher_model="a/c", rollout={"gpus": 1})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(max_lag=1), "`max_lag: 1` needs the sampler to work while the trainer does, but they share a pool"),
        (APART | dict(max_lag=1, colocate_groups=[["train", "rollout"]]), "share a pool"),
        (APART | dict(max_lag=2, steps_per_generation=2), "Set it to 3 or more"),
        (GKD | dict(max_lag=1, seq_kd=True), "Give the teacher `gpus`"),
        (GKD | dict(max_lag=1, colocate_groups=[["rollout", "teacher"]], sleep_level=2), "Set `sleep_level: 1`"),
        (dict(max_turns=3), "Set `tools`, `environment` or `agent`"),
        (dict(tools="a.py:f", max_turns=1), "before any tool can answer"),
        (dict(tools=["a.py:f", "b.py:f"]), "two named f"),
        (dict(tools="calculator"), "file.py:name"),
        (dict(environment="a.py:E", reward_weights=[1]), "then the `environment`"),
        (GKD | dict(tools="a.py:f"), "Set `lmbda: 1`"),
    ],
)
def test_refusals(tmp_path, settings, message):
    with pytest.raises(ConfigError, match=message):
        load(tmp_path, **settings)
