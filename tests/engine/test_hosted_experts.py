"""Whole runs of mixtures of experts on transformers' layers, against transformers' eager code."""

import itertools
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from suite.batch.groups import Branch, Group
from suite.client.models import Policy
from suite.common.errors import ConfigError
from suite.controller.preflight import load_checked
from tests.support import collectives, gpu_branches, hosted, nccl_replay, parity
from tests.support.harness import layout, train, write_config

pytestmark = pytest.mark.slow
thorough = pytest.mark.thorough

FAMILIES = ["qwen3_5_moe_text", "qwen3_next", "deepseek_v3", "glm4_moe", "gpt_oss"]
RECOMPUTE = dict(recompute_granularity="full")
EP2, TP2_EP2 = layout(dp=2, ep=2), layout(tp=2, ep=2)
ON_GPU = dict(probes=["tests.support.gpu_branches", collectives.PROBE], torch_dtype="bfloat16", stall_timeout=400)


def with_forced_experts(groups, among):
    """A choice among the first few experts, which follows from the token and the layer."""

    def choice(tokens):
        first = np.asarray(tokens)[:, None] + np.arange(5)
        return (np.stack([first, first + 1], axis=-1) % among).astype(np.int16)

    return [
        Group(g.prefix, [Branch(b.tokens, b.scored, choice(b.tokens[:-1])) for b in g.branches], choice(g.prefix))
        for g in groups
    ]


@thorough
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("settings", [EP2, TP2_EP2], ids=["ep2", "tp2-ep2"])
def test_split_experts_train_as_transformers_whole_ones_do(tmp_path, tiny_model, family, settings):
    trace = train(tmp_path, tiny_model(family), settings is EP2, probes=[collectives.PROBE], **settings)
    parity.assert_matches(trace)
    nccl_replay.check(trace)


@pytest.mark.parametrize(
    ("family", "among", "settings"),
    [
        pytest.param("deepseek_v3", 4, layout(tp=2, cp=2, ep=2, **RECOMPUTE), id="tp2-cp2-ep2"),
        pytest.param("gpt_oss", 2, EP2 | RECOMPUTE | dict(overlap_grad_reduce=True), id="a-rank-gets-no-token"),
        pytest.param("qwen3_next", 4, layout(pp=2, dp=2, ep=2, **RECOMPUTE), id="pp2-ep2", marks=thorough),
        pytest.param("glm4_moe", 4, layout(tp=2), id="tp2", marks=thorough),
    ],
)
def test_training_uses_the_replayed_experts(tmp_path, tiny_model, monkeypatch, family, among, settings):
    step = Policy.train_step
    monkeypatch.setattr(
        Policy, "train_step", lambda it, groups, loss: step(it, with_forced_experts(groups, among), loss)
    )
    trace = train(tmp_path, tiny_model(family), probes=[collectives.PROBE], **settings)
    model = parity.load(tiny_model(family))
    parity.replay_experts(model, with_forced_experts([group for groups, _ in trace.steps for group in groups], among))
    parity.assert_matches(trace, model=model)
    nccl_replay.check(trace)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        pytest.param("gpt_oss", TP2_EP2 | RECOMPUTE, id="tp2-ep2"),
        pytest.param("qwen3_next", layout(cp=2, pp=2, moe_router_dtype="fp32"), id="cp2-pp2", marks=thorough),
    ],
)
def test_the_auxiliary_loss_equals_transformers(tmp_path, tiny_model, family, settings):
    settings = settings | dict(moe_aux_loss_coeff=0.3, micro_batch_size=1, probes=[collectives.PROBE])
    trace = train(tmp_path, tiny_model(family), **settings)

    def loss(model, start, trace, step):
        fed = [ids[:-1] for ids, _ in parity.sequences(trace.steps[step - 1][0])]
        total = sum(
            load_balancing_loss_func((logits,), 4, 2) * len(ids)
            for ids in fed
            for logits in model(ids[None], output_router_logits=True).router_logits
        )
        balance = total / 2 / sum(map(len, fed))  # transformers does not divide by k
        assert trace.column("aux_loss")[step - 1] == pytest.approx(0.3 * balance.item(), abs=1e-5)
        return parity.sft_loss(model, start, trace, step) + 0.3 * (balance - balance.detach())  # `loss` leaves it out

    parity.assert_matches(trace, loss)
    nccl_replay.check(trace)


def test_weight_decay_spares_the_experts_stacked_biases(tmp_path):
    model = hosted.model("gpt_oss")
    for layer in model.model.layers:
        layer.mlp.experts.down_proj_bias.data.fill_(1)  # which one step of decay would lower by 0.001
    model.save_pretrained(hosted.save_model(tmp_path / "model", "gpt_oss"))
    trace = train(tmp_path, tmp_path / "model", train_iters=1, adam_eps=1e6)  # so that only decay moves a weight
    before, after = parity.read_weights(tmp_path / "model"), parity.read_weights(trace.checkpoint)
    moved = {name for name in before if (before[name] - after[name]).abs().max() > 1e-5}
    decayed = transformers.Trainer.get_decay_parameter_names(None, model)
    assert moved == {name for name in decayed if before[name].dim() > 1}


def test_what_a_router_does_not_allow_is_said_before_the_run(tmp_path, tiny_model):
    with pytest.raises(ConfigError, match=r"moe_aux_loss_coeff.*needs a softmax"):
        load_checked(write_config(tmp_path, tiny_model("deepseek_v3"), moe_aux_loss_coeff=0.1), ())
    for family, noticed in (("deepseek_v3", False), ("phimoe", True)):
        config, _ = load_checked(write_config(tmp_path, tiny_model(family), recipe="grpo"), ())
        assert any("`moe_routing_replay` has no effect" in notice for notice in config.notices) == noticed


@pytest.mark.parametrize("family", [pytest.param(name, marks=[thorough] * (name != "gpt_oss")) for name in FAMILIES])
def test_on_a_gpus_branches_the_samplers_experts_are_replayed(tmp_path, tiny_model, family):
    trace = train(tmp_path, tiny_model(family), recipe="grpo", beta=0, train_iters=1, **TP2_EP2, **ON_GPU)
    model = parity.load(tiny_model(family))
    parity.replay_experts(model, trace.steps[0][0])
    rounded = type(model).from_pretrained(tiny_model(family), dtype=torch.bfloat16)
    model.load_state_dict(rounded.state_dict())
    error = parity.compare(trace, model=model)[0]["relative gradient"]
    print(f"relative gradient error {error:.4f}, logprob_gap {trace.column('logprob_gap')[0]:.4f}")
    assert error < 0.025 and trace.column("logprob_gap")[0] < 0.01
    nccl_replay.check(trace)
    ran = set(itertools.chain(*gpu_branches.ran(tmp_path)))
    assert "_grouped_mm" in ran and "colliding 16-bit atomics" not in ran


@pytest.fixture
def fine_biases(tmp_path, tiny_model):
    """A model whose routers' biases decide for experts 2 and 3, by a margin that bfloat16 would round to nothing."""
    folder = shutil.copytree(tiny_model("deepseek_v3"), tmp_path / "model")
    for path in folder.glob("*.safetensors"):
        weights = load_file(path)
        biases = {name: torch.tensor([1024.0, 1024.0, 1026.0, 1026.0]) for name in weights if "correction_bias" in name}
        save_file(weights | biases, path, metadata={"format": "pt"})
    return folder


def routers(weights):
    return {name: weight for name, weight in weights.items() if ".mlp.gate." in name}


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(EP2 | {"rollout": {"gpus": 1}}, id="streamed"),
        pytest.param({"rollout": {"gpus": 1}}, id="mirrored", marks=thorough),
        pytest.param({}, id="shared", marks=thorough),
    ],
)
def test_routers_stay_float32_in_the_sampler_and_the_files(tmp_path, fine_biases, settings):
    trace = train(tmp_path, fine_biases, recipe="grpo", beta=0, torch_dtype="bfloat16", save_steps=1, **settings)
    for groups, _ in trace.steps:
        assert {expert for group in groups for expert in group.experts[:, 1:].flat} == {2, 3}
    before = routers(parity.read_weights(fine_biases))
    saved = parity.read_weights(trace.checkpoint.with_name("checkpoint-1"))
    assert {name for name, weight in saved.items() if weight.dtype == torch.float32} == before.keys()
    (held,) = trace.samplers(1)
    assert parity.largest_difference(routers(held), routers(saved)) == 0
    for name, weight in routers(saved).items():
        assert not torch.equal(weight, weight.bfloat16().float())
        assert torch.equal(weight, before[name]) == ("bias" in name)


def test_a_run_with_two_dtypes_resumes_exactly(tmp_path, tiny_model):
    """Float32 weights have no main copy, and Megatron reorders them among the others."""
    settings = dict(torch_dtype="bfloat16", offload_model=True, offload_optimizer=True, **EP2)
    model = tiny_model("glm4_moe")
    unbroken = train(tmp_path, model, strict=True, save_steps=1, **settings)
    want = parity.read_weights(unbroken.checkpoint)
    shutil.rmtree(unbroken.checkpoint)
    resumed = train(tmp_path, model, save_steps=1, **settings)
    assert len(resumed.steps) == 1
    assert parity.largest_difference(parity.read_weights(resumed.checkpoint), want) == 0
