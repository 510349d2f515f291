"""`optimizer_cpu_offload` beside the ordinary optimizer, which the layouts' tests compare with transformers."""

import pytest
import torch

from suite.config.sections import OptimizerSettings
from suite.device.device import Device
from suite.engine import host_adamw
from tests.support import parity
from tests.support.harness import layout, read_lines, train

PROBES = ["tests.support.small_buffers"]
SCHEDULE = dict(train_iters=3, lr_decay_style="cosine", lr_decay_iters=4, tensors=False)
THOROUGH = pytest.mark.thorough


def test_it_takes_torchs_steps_and_skips_one_that_is_not_finite(monkeypatch):
    monkeypatch.setattr(host_adamw, "STRETCH_ELEMENTS", 64)
    torch.manual_seed(0)
    shards = [torch.randn(300).bfloat16(), torch.randn(7), torch.randn(128).bfloat16()]
    copies = [shard.float().clone() for shard in shards]

    def groups(tensors):
        return [dict(params=tensors[:2], lr=0.1, weight_decay=0.3), dict(params=tensors[2:], lr=0.02, weight_decay=0)]

    settings = OptimizerSettings(adam_beta1=0.8, adam_beta2=0.9, adam_eps=1e-3)
    ours = host_adamw.HostAdamW(groups(shards), settings, Device(torch.device("cpu"), gpu=False))
    theirs = torch.optim.AdamW(groups(copies), betas=(0.8, 0.9), eps=1e-3, foreach=False)
    for scale, finite in ((1.0, True), (1.0, False), (4.0, True), (2.0, True)):
        for shard, copy in zip(shards, copies, strict=True):
            shard.decoupled_grad = torch.randn(len(shard))
            copy.grad = shard.decoupled_grad / scale
        ours.grad_scale, ours.found_inf = torch.tensor(scale), torch.tensor(float(not finite))
        ours.step()
        if finite:
            theirs.step()
        for shard, copy in zip(shards, copies, strict=True):
            torch.testing.assert_close(ours.mains[shard], copy)
            assert torch.equal(shard, ours.mains[shard].to(shard.dtype))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3", dict(torch_dtype="bfloat16")),
        pytest.param("qwen3_moe", layout(dp=2, ep=2, overlap_param_gather=True), marks=THOROUGH),
        pytest.param("llama", layout(tp=2, pp=2, torch_dtype="bfloat16"), marks=THOROUGH),
        pytest.param("qwen2", layout(dp=2, torch_dtype="bfloat16", tuner_type="lora"), marks=THOROUGH),
        pytest.param("deepseek_v3", dict(torch_dtype="bfloat16"), marks=THOROUGH),
        pytest.param("qwen3", dict(recipe="ppo", offload_model=True, offload_optimizer=True), marks=THOROUGH),
    ],
)
def test_it_equals_the_ordinary_optimizer_and_each_resumes_from_the_other(tmp_path, tiny_model, family, settings):
    model, settings = tiny_model(family), SCHEDULE | settings
    ordinary = train(tmp_path / "ordinary", model, **settings)
    train(tmp_path, model, **settings | {"train_iters": 1})
    on_host = settings | dict(optimizer_cpu_offload=True, train_iters=2)
    events = train(tmp_path, model, strict=True, probes=PROBES, **on_host).events()
    mixed = train(tmp_path, model, **settings)

    assert len(mixed.steps) == 1 and mixed.column("grad_norm") == ordinary.column("grad_norm")
    assert parity.largest_difference(*(parity.read_weights(run.checkpoint) for run in (mixed, ordinary))) == 0
    update = [event for event in events if event["moment"] == "update"][-1]
    assert not update["parts"]["main weights"] and not update["parts"]["optimizer state"]
    if "recipe" not in settings:
        beside_the_parts = update["live"] - sum(update["parts"].values())
        assert beside_the_parts < max(4000, update["parts"]["gradients"] / 10), "no state hides on the device"


@pytest.mark.slow
@THOROUGH
def test_a_save_in_the_background_holds_its_own_step(tmp_path, tiny_model):
    settings = SCHEDULE | dict(optimizer_cpu_offload=True, torch_dtype="bfloat16", save_steps=1)
    unbroken = train(tmp_path, tiny_model(), strict=True, **settings)
    weights = parity.read_weights(unbroken.checkpoint)
    for step in (2, 3):
        (unbroken.checkpoint.with_name(f"checkpoint-{step}") / "hetsuite.json").unlink()
    resumed = train(tmp_path, tiny_model(), **settings)
    assert len(resumed.steps) == 2
    assert parity.largest_difference(parity.read_weights(resumed.checkpoint), weights) == 0


@pytest.mark.slow
def test_a_save_that_is_waited_for_leaves_megatron_nothing_to_copy(tmp_path, tiny_model):
    settings = dict(optimizer_cpu_offload=True, async_save=False, train_iters=1)
    train(tmp_path, tiny_model(), tensors=False, probes=PROBES, **settings)
    assert read_lines(tmp_path / "views-0.jsonl") == [0]
