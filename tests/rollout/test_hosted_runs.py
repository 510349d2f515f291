"""Whole online runs whose built-in sampler has transformers' own layers."""

import numpy as np
import pytest
import torch

from suite.batch.groups import branches
from suite.controller.preflight import load_checked
from tests.client import test_episodes
from tests.rollout.test_hosted_sampler import save_shrunken
from tests.rollout.test_vllm import CAPITALS
from tests.support import parity, tiny
from tests.support.harness import layout, train, write_config

pytestmark = pytest.mark.slow
thorough = pytest.mark.thorough


def test_a_shrunken_qwen3_5_learns_with_grpo(tmp_path, tiny_model):
    (tmp_path / "reward.py").write_text(CAPITALS)
    settings = dict(recipe="grpo", reward_funcs=[f"{tmp_path}/reward.py:capitals"], train_iters=12, beta=0)
    trace = train(tmp_path, tiny_model("qwen3_5_text"), tensors=False, max_tokens_per_microbatch=512, **settings)
    rewards, gap = trace.column("reward"), max(trace.column("logprob_gap"))
    print(f"reward {rewards[0]:.2f} to {rewards[-1]:.2f}, largest logprob_gap {gap:.1e}")
    assert np.mean(rewards[-3:]) > np.mean(rewards[:3]) + 0.3, rewards
    assert gap < 1e-4


@thorough
@pytest.mark.parametrize("settings", [layout(), layout(pp=2)], ids=["in_place", "in_buckets"])
def test_routers_cross_the_link_in_float32(tmp_path, tiny_model, settings):
    folder = tiny_model("deepseek_v3")
    settings = settings | dict(recipe="grpo", beta=0, torch_dtype="bfloat16", rollout={"gpus": 1}, save_steps=1)
    trace = train(tmp_path, folder, **settings)
    for version, saved in enumerate([folder, trace.checkpoint.with_name("checkpoint-1")]):
        (sampled,) = trace.samplers(version)
        for name, weight in parity.read_weights(saved).items():
            want = weight if ".mlp.gate." in name else weight.bfloat16()
            assert sampled[name].dtype == want.dtype and torch.equal(sampled[name].flatten(), want.flatten()), name


@thorough
def test_episodes_on_a_hybrid_with_experts_and_two_replicas(tmp_path, tiny_model):
    hybrid = tiny_model("qwen3_next", max_position_embeddings=2048)
    test_episodes.test_an_environment_with_experts_and_two_replicas(tmp_path, lambda *_, **__: hybrid)


@thorough
def test_an_old_family_on_transformers_layers_lends_the_sampler_its_adapters(tmp_path, tiny_model):
    settings = dict(recipe="grpo", model_impl="transformers", tuner_type="lora", lora_rank=4)
    trace = train(tmp_path, tiny_model("mixtral"), True, **settings)
    parity.assert_matches(trace)
    assert max(trace.column("logprob_gap")) < 1e-4


@thorough
def test_a_model_without_pages_trains_on_its_samples_and_says_that_it_is_slow(tmp_path):
    folder = save_shrunken(tmp_path / "model", "llama4_text")
    tiny.tokenizer().save_pretrained(folder)
    trace = train(tmp_path, folder, True, recipe="grpo", beta=0, global_batch_size=8, max_completion_length=6)
    assert any("decodes one sequence at a time" in notice for notice in trace.config.notices)
    assert max(trace.column("logprob_gap")) < 1e-4


@thorough
def test_the_host_waits_once_per_token_on_a_hybrid(tmp_path, tiny_model):
    trace = train(tmp_path, tiny_model("qwen3_5_text"), True, False, recipe="grpo", train_iters=1, beta=0)
    longest = max(len(branch.tokens) for branch in branches(trace.steps[0][0]))
    assert [event["syncs"] for event in trace.events() if event["moment"] == "after generate"] == [longest]


def test_sequences_that_may_outgrow_short_rope_are_announced(tmp_path, tiny_model):
    for max_length, announced in ((246, False), (247, True)):
        config, _ = load_checked(write_config(tmp_path, tiny_model("phi3"), recipe="grpo", max_length=max_length), ())
        assert any("Beyond 256 tokens" in notice for notice in config.notices) == announced
