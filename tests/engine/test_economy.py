"""What a step may cost: waits for the device, memory and arithmetic. Nothing here is timed."""

import contextlib
import json
from unittest import mock

import numpy as np
import pytest
import torch

from suite.batch.groups import Branch, Group, branches
from suite.common.metrics import numbers
from suite.controller import training
from suite.controller.control import Control
from suite.controller.preflight import load_checked
from suite.losses.likelihood import CrossEntropy
from suite.losses.policy import ClippedPolicyLoss, PolicyTargets
from suite.losses.preference import DpoLoss, DpoTargets
from suite.telemetry.display import Display
from tests.support import parity, tiny
from tests.support.harness import forking_launcher, layout, read_lines, train, write_config

slow = pytest.mark.slow
POLICY_LOSS = ClippedPolicyLoss(temperature=0.7, low=0.8, high=1.2)


@contextlib.contextmanager
def policy_of(folder, model, strict=True, tensors=False, **settings):
    settings = dict(max_tokens_per_microbatch=10**5, train_iters=99) | settings
    config, _ = load_checked(write_config(folder, model, **settings), ())
    with (
        forking_launcher(config, folder, strict, tensors) as launcher,
        training.open_run(config, launcher, Control(), Display(folder / "controller.log"), mock.Mock()) as (run, *_),
    ):
        yield run.policy


def last_event(folder):
    return read_lines(folder / "events-train-0.jsonl")[-1]


def groups_of(count, prefix, lengths):
    random = np.random.default_rng(0)

    def branch(size):
        return Branch(random.integers(3, 99, size, np.int32), np.arange(size) >= (not prefix))

    return [Group(random.integers(3, 99, prefix, np.int32), list(map(branch, lengths))) for _ in range(count)]


def policy_targets(groups, advantages):
    sizes = [int(branch.scored.sum()) for branch in branches(groups)]
    per_token = [np.full(size, value) for size, value in zip(sizes, advantages, strict=True)]
    return PolicyTargets(per_token, [np.full(size, -4.0) for size in sizes])


@slow
def test_waits_for_the_device_depend_on_neither_layers_nor_sequences(tmp_path, tiny_model):
    """Three in a step: for the metrics, for the gradient's norm, and before the worker goes idle."""
    found = []
    for layers, count in ((1, 1), (3, 5)):
        folder, groups = tmp_path / str(layers), groups_of(count, 6, [4, 7])
        with policy_of(folder, tiny_model("qwen3", num_hidden_layers=layers), torch_dtype="bfloat16") as policy:
            for loss, targets in (
                (CrossEntropy(), None),
                (DpoLoss("sigmoid", 0.1, 0, 0), DpoTargets()),
                (POLICY_LOSS, policy_targets(groups, [1, -1] * count)),
            ):
                policy.train_step(groups, loss, targets)
                found.append(last_event(folder)["syncs"])
    assert found == [3] * 6


@slow
def test_memory_grows_linearly_and_never_holds_all_the_logits(tmp_path, tiny_model):
    vocab, unit = 4096, 512  # the head's chunk, so that it takes the same room in every step
    model = tiny_model(vocab_size=vocab, num_hidden_layers=1, num_attention_heads=2, max_position_embeddings=8192)
    with policy_of(tmp_path, model) as policy:

        def activations(groups):
            policy.train_step(groups, CrossEntropy())
            event = last_event(tmp_path)
            return event["peak"] - event["live"]

        for shape in (
            lambda times: groups_of(1, 0, [times * unit + 1]),
            lambda times: groups_of(1, times * unit // 2, [times * unit // 2] * 2),
            lambda times: groups_of(times, 0, [unit + 1]),
        ):
            one, two, ten = (activations(shape(times)) for times in (1, 2, 10))
            assert ten - one < 1.1 * 9 * (two - one)
            assert ten < 10 * unit * vocab * 4


@pytest.mark.parametrize("settings", [{}, pytest.param(layout(tp=2, overlap_grad_reduce=True), marks=slow)], ids=str)
def test_pairs_beyond_the_heads_chunk_keep_their_gradient(tmp_path, tiny_model, settings):
    """The head differentiates whole pairs: two small ones together, then one that takes two chunks."""
    source = tiny_model(num_hidden_layers=1, max_position_embeddings=512)
    groups = groups_of(2, 3, [100, 120]) + groups_of(1, 5, [300, 280]) + groups_of(1, 2, [9, 4])
    with policy_of(tmp_path, source, False, True, **settings) as policy:
        policy.train_step(groups, DpoLoss("sigmoid", 0.01, 0, 0), DpoTargets())
    model = parity.load(source)
    sums = torch.stack([each.sum() for each in parity.logprobs(model, groups)])
    (-torch.nn.functional.logsigmoid(0.01 * (sums[0::2] - sums[1::2]))).mean().backward()
    assert_gradients(tmp_path, 1, model)


def assert_gradients(folder, step, model):
    found = [part for path in folder.glob(f"policy-gradients-{step}-*.pt") for part in torch.load(path)]
    assert parity.gradient_differences(found, model).abs().max() < parity.FLOAT32["gradient"]


def test_groups_without_advantages_are_measured_but_not_trained(tmp_path, tiny_model):
    groups, advantages = groups_of(3, 5, [4, 6]), [0, 0, 1, -1, 0, 0]
    with policy_of(tmp_path, tiny_model(), False, True) as policy:
        metrics = numbers(policy.train_step(groups, POLICY_LOSS, policy_targets(groups, advantages)))
        moments = [event["moment"] for event in read_lines(tmp_path / "events-train-0.jsonl")]
        idle = numbers(policy.train_step(groups, POLICY_LOSS, policy_targets(groups, [0] * 6)))
    assert moments[-4:] == ["after policy", "backward", "update", "after policy"]
    assert (idle["loss"], idle["grad_norm"], idle["tokens"]) == (0, 0, 30) and idle["entropy"] > 0

    model = parity.load(tiny_model())
    logprobs = parity.logprobs(model, groups, 0.7)
    (-sum(each.mean() * advantage for each, advantage in zip(logprobs, advantages, strict=True)) / 6).backward()
    assert_gradients(tmp_path, 1, model)
    assert metrics["tokens"] == 30
    assert metrics["logprob_gap"] == pytest.approx((torch.cat(logprobs) + 4).abs().mean().item(), abs=1e-5)


def test_a_pull_towards_another_model_leaves_no_group_flat():
    zeros, places = [np.zeros(2)], range(1)
    with_kl = ClippedPolicyLoss(temperature=1, low=0.8, high=1.2, beta=0.1, teacher_weight=0.1)
    assert with_kl.has_zero_gradient(PolicyTargets(zeros, zeros), places)
    assert not with_kl.has_zero_gradient(PolicyTargets(zeros, zeros, reference=zeros), places)
    assert not with_kl.has_zero_gradient(PolicyTargets(zeros, zeros, teacher=zeros), places)
    assert POLICY_LOSS.has_zero_gradient(PolicyTargets(zeros, zeros, reference=zeros), places)


@pytest.mark.parametrize(
    ("family", "settings"), [("qwen2", {}), pytest.param("llama", layout(cp=2, recipe="grpo"), marks=slow)], ids=str
)
def test_a_shared_system_prompt_changes_nothing(tmp_path, tiny_model, family, settings):
    rows = read_lines(tiny.write_rows(tmp_path / "plain.jsonl", settings.get("recipe", "sft")))
    for index, row in enumerate(rows):
        row["messages"].insert(
            0, {"role": "system", "content": ("Answer in a few words.", "Be kind to all of them.")[index % 2]}
        )
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = settings | dict(dataset=tmp_path / "rows.jsonl", max_tokens_per_microbatch=512)
    parity.assert_matches(train(tmp_path, tiny_model(family), **settings))
