"""Users' losses, against the built-in one and against transformers."""

import functools

import pytest
import torch
import torch.nn.functional as F

from suite.batch.groups import branches
from suite.device.device import Device
from tests.support import parity, reward, tiny
from tests.support.harness import ROOT, layout, train

FILE = ROOT / "tests" / "support" / "methods.py"
CHUNK = 4
slow, thorough = pytest.mark.slow, pytest.mark.thorough


def install(folder):
    """In each worker: a head whose chunks are shorter than most completions."""
    Device.head_chunk = CHUNK


def run(folder, model, **settings):
    trace = train(folder, model, probes=["tests.methods.test_losses"], **{"recipe": "grpo"} | settings)
    assert max(branch.scored.sum() for branch in branches(trace.steps[0][0])) > 2 * CHUNK
    return trace


@slow
@pytest.mark.parametrize(
    "ranks", [layout(tp=2, pp=2), pytest.param(layout(cp=2), marks=thorough)], ids=["tp2-pp2", "cp2"]
)
def test_the_built_in_loss_as_a_users_file_gives_the_same_gradients(tmp_path, tiny_model, ranks):
    common = dict(steps_per_generation=2, global_batch_size=8, epsilon=0.03, ref_model=tiny_model(seed=2), **ranks)
    common["rollout_importance_sampling_mode"] = "token_truncate"
    built_in = run(tmp_path / "built-in", tiny_model(), **common)
    own = run(tmp_path / "own", tiny_model(), policy_loss=f"{FILE}:clipped", plugin_args={"epsilon": 0.03}, **common)
    assert built_in.column("clip_fraction")[1] > 0

    files = sorted(path.name for path in built_in.folder.glob("policy-gradients-*"))
    assert len(files) == 2 * ranks["train"]["gpus"]
    for name in files:
        got, want = ([part[-1] for part in torch.load(trace.folder / name)] for trace in (own, built_in))
        torch.testing.assert_close(got, want, rtol=0, atol=1e-6, equal_nan=True)
    assert own.column("loss") == pytest.approx(built_in.column("loss"), abs=1e-6)
    assert own.column("method/gap") == pytest.approx(own.column("method/tokens_gap")) and own.column("method/gap")[1]


def plain_loss(model, start, trace, step, term):
    """A mean per completion, and then over them."""
    groups, losses = trace.steps[step - 1][0], []
    rewards = torch.tensor([reward.varied([branch.tokens.tolist() for branch in group.branches]) for group in groups])
    advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).flatten()
    for (ids, scored), advantage in zip(parity.sequences(groups), advantages, strict=True):
        if scored.any():
            everything = (model(ids[None]).logits[0, :-1] / 0.7).log_softmax(-1)[scored[1:]]
            logprobs = everything.gather(1, ids[scored][:, None])[:, 0]
            losses.append(term(logprobs, -(everything.exp() * everything).sum(-1), advantage, step).mean())
    return sum(losses) / len(advantages)


@pytest.mark.parametrize(
    "ranks",
    [{}, pytest.param(layout(cp=2), marks=slow), pytest.param(layout(tp=2, pp=2), marks=thorough)],
    ids=["one", "cp2", "tp2-pp2"],
)
def test_a_sequence_level_loss_with_entropy_equals_transformers(tmp_path, tiny_model, ranks):
    def term(logprobs, entropy, advantage, step):
        return (advantage - 0.1 * step) * torch.tanh(logprobs.mean() / 4) - 0.2 * entropy.square()

    trace = run(tmp_path, tiny_model(), beta=0, policy_loss=f"{FILE}:by_sequence", strict=not ranks, **ranks)
    parity.assert_matches(trace, functools.partial(plain_loss, term=term))


@slow
@pytest.mark.parametrize("ranks", [layout(tp=2), pytest.param(layout(cp=2), marks=thorough)], ids=["tp2", "cp2"])
def test_the_entropy_bonus_equals_transformers(tmp_path, tiny_model, ranks):
    def term(logprobs, entropy, advantage, step):
        return -(logprobs - logprobs.detach()).exp() * advantage - 0.5 * entropy

    trace = run(tmp_path, tiny_model(), beta=0, entropy_coef=0.5, **ranks)
    parity.assert_matches(trace, functools.partial(plain_loss, term=term))


@slow
def test_a_recipes_own_loss_equals_transformers(tmp_path, tiny_model):
    def loss(model, start, trace, step):
        means = 2 * torch.stack([each.mean() for each in parity.logprobs(model, trace.steps[step - 1][0])])
        return -F.logsigmoid(means[0::2] - means[1::2] - 0.3).mean()

    rows = tiny.write_rows(tmp_path / "rows.jsonl", "dpo")
    settings = dict(recipe=f"{FILE}:simpo", based_on="dpo", reference_free=True, plugin_args={"margin": 0.3})
    trace = train(tmp_path, tiny_model(), dataset=rows, val_dataset=rows, **settings, **layout(dp=2))
    parity.assert_matches(trace, loss)
    assert len(trace.column("eval_loss")) == 2
