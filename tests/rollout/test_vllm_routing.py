"""vLLM's routing reaches the trainer. tests/support/vllm_routing_worker.py says what stands in on a CPU."""

import json

import numpy as np
import pytest

from suite.controller.preflight import load_checked
from tests.support import harness, parity, vllm_env


def test_without_prefix_caching_a_notice_says_that_nothing_is_replayed(tmp_path, tiny_model):
    for caching in (True, False):
        keys = dict(recipe="grpo", use_vllm=True, vllm_enable_prefix_caching=caching)
        config, _ = load_checked(harness.write_config(tmp_path, tiny_model("mixtral"), **keys), ())
        assert any("`moe_routing_replay` has no effect" in notice for notice in config.notices) != caching


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.vllm
@pytest.mark.parametrize(("family", "ranks"), [("qwen3_moe", 2), ("glm4_moe", 1)])
def test_the_trainer_gets_the_experts_that_transformers_would_choose(tmp_path, tiny_model, monkeypatch, family, ranks):
    """The prompts are longer than a block of the prefix cache, so that some of their routing comes from it."""
    vllm_env.vllm_python()
    spawn = vllm_env.spawn
    worker = ["-m", "tests.support.vllm_routing_worker"]
    monkeypatch.setattr(vllm_env, "spawn", lambda command, *more: spawn([command[0], *worker], *more))
    monkeypatch.setattr(harness, "forking_launcher", lambda config, folder, *_: vllm_env.launcher_for(config, folder))
    rows = [{"messages": [{"role": "user", "content": "AB" * 70 + letter}]} for letter in "CDEFGHIJ"]
    (tmp_path / "long.jsonl").write_text("\n".join(map(json.dumps, rows)))
    folder = tiny_model(family, head_dim=32, num_hidden_layers=2, moe_intermediate_size=32)  # for vLLM's CPU kernels
    settings = dict(recipe="grpo", beta=0, dataset=tmp_path / "long.jsonl", max_tokens_per_microbatch=256, save_steps=1)
    settings |= dict(use_vllm=True, vllm_tensor_parallel_size=ranks, rollout={"gpus": ranks}, stall_timeout=500)
    trace = harness.train(tmp_path, folder, **settings)

    assert max(trace.column("logprob_gap")) < 1e-4
    for weights, (groups, _) in zip([folder, trace.checkpoint.with_name("checkpoint-1")], trace.steps, strict=True):
        model, chosen = parity.load(weights), {}
        for number, layer in enumerate(model.model.layers):
            if hasattr(layer.mlp, "experts"):
                layer.mlp.experts.register_forward_pre_hook(
                    lambda _, given, n=number, c=chosen: c.update({n: given[1]})
                )
        routings = [np.concatenate([group.experts, branch.experts]) for group in groups for branch in group.branches]
        for (ids, _), routing in zip(parity.sequences(groups), routings, strict=True):
            model(ids[None, :-1])
            assert len(ids) > 128 and chosen
            for number, want in chosen.items():
                assert np.sort(routing[:, number]).tolist() == want.sort().values.tolist()
