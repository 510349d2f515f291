"""LoRA on transformers' own layers, against PEFT."""

import json

import peft
import pytest
import torch

from suite.common.errors import ConfigError
from suite.controller.preflight import load_checked
from tests.support import parity
from tests.support.harness import layout, train, write_config

LORA = dict(tuner_type="lora", lora_rank=4, lora_alpha=6)
FULL = dict(recompute_granularity="full")
EXPERTS = dict(target_parameters=["experts.gate_up_proj", "experts.down_proj"])
SLOW, THOROUGH = [pytest.mark.slow], [pytest.mark.slow, pytest.mark.thorough]
IDS = torch.arange(3, 30)[None]


def case(name, family, marks=THOROUGH, strict=False, **settings):
    return pytest.param(family, strict, settings, id=name, marks=marks)


CASES = [
    case("one", "qwen3_5_text", SLOW, strict=True),
    case("tp2-sp", "qwen3_next", **layout(tp=2, **FULL)),
    case("tp2-latent", "deepseek_v3", **layout(tp=2, ep=2)),
    case("tp2-fused", "phi3", **layout(tp=2, target_modules=["qkv_proj", "layers.1.mlp.down_proj"])),
    case("tp4-beyond-kv-heads", "olmo2", **layout(tp=4)),
    case("cp2", "gemma3_text", **layout(cp=2)),
    case("interleaved-dp2-overlap", "olmo3", **layout(pp=2, vpp=2, dp=2, overlap_param_gather=True, **FULL)),
    case("pattern-in-one-stage", "smollm3", **layout(pp=2, target_regex=r".*\.4\.self_attn\.[qv]_proj")),
    case("pattern-hand-written", "qwen3", **layout(pp=2, target_regex=r".*\.[01]\.mlp\.(up|down)_proj")),
    case("experts-tp2-ep2", "gpt_oss", SLOW, **layout(tp=2, ep=2, modules_to_save=["router", "lm_head"], **EXPERTS)),
    case("experts-stored-apart", "glm4_moe", **layout(dp=2, ep=2, overlap_param_gather=True, **EXPERTS, **FULL)),
    case("experts-alone-renamed", "mixtral", target_modules=[], target_parameters="down_proj", modules_to_save="gate"),
    case("routers-with-bias", "deepseek_v3", modules_to_save=["gate", "input_layernorm", "norm"]),
    case("tied-table-pp2", "gemma3_text", **layout(pp=2, modules_to_save=["embed_tokens"])),
    case("table-and-head-tp2", "qwen2", **layout(tp=2, modules_to_save=["embed_tokens", "lm_head", "norm"])),
    case("transposed-linears", "gpt2"),
    case("grpo", "qwen3_5_moe_text", SLOW, recipe="grpo", router_replay_mode="disabled", **EXPERTS),
    case("grpo-latent-apart", "deepseek_v3", recipe="grpo", router_replay_mode="disabled", rollout={"gpus": 1}),
    case("grpo-saved-tp2", "olmo2", **layout(tp=2, recipe="grpo", modules_to_save=["norm", "lm_head"])),
]


@pytest.mark.parametrize(("family", "strict", "settings"), CASES)
def test_lora_equals_peft(tmp_path, tiny_model, family, strict, settings):
    trace = train(tmp_path, tiny_model(family), strict, **LORA, **settings)
    want = parity.assert_matches(trace)(IDS).logits
    assert (want - parity.load(tiny_model(family))(IDS).logits).abs().max() > 0.02

    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(trace.checkpoint)
    assert parity.stored(adapted).keys() == parity.read_weights(trace.checkpoint).keys()
    torch.testing.assert_close(adapted(IDS).logits, want, atol=1e-3, rtol=0)
    merged = parity.load(f"{trace.checkpoint}-merged")
    torch.testing.assert_close(merged(IDS).logits, adapted(IDS).logits, atol=2e-5, rtol=0)
    if settings.get("recipe") == "grpo":
        assert max(trace.column("logprob_gap")) < 1e-4
        assert ("reference weights" in trace.events()[-1]["parts"]) == ("modules_to_save" in settings)


@pytest.mark.slow
@pytest.mark.thorough
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, tiny_model):
    settings = LORA | EXPERTS | dict(modules_to_save=["gate", "norm"], merge_lora=False)
    model = tiny_model("mixtral")
    unbroken = train(tmp_path / "unbroken", model, **settings)
    train(tmp_path / "resumed", model, **settings, train_iters=1)
    resumed = train(tmp_path / "resumed", model, **settings)
    assert len(resumed.steps) == 1
    assert parity.largest_difference(*(parity.read_weights(run.checkpoint) for run in (resumed, unbroken))) == 0


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_dropout_replays_under_recomputation(tmp_path, tiny_model, sequence_parallel):
    common = LORA | layout(tp=2, sequence_parallel=sequence_parallel, merge_lora=False)
    plain, recomputed, without = (
        train(tmp_path / str(index), tiny_model("qwen3_5_text"), **common, **settings)
        for index, settings in enumerate([{"lora_dropout": 0.5}, {"lora_dropout": 0.5, **FULL}, {}])
    )
    assert recomputed.column("grad_norm") == pytest.approx(plain.column("grad_norm"), abs=1e-6)
    assert abs(plain.column("loss")[-1] - without.column("loss")[-1]) > 1e-4


def test_hand_written_layers_are_described_by_their_last_words(tmp_path, tiny_model):
    trace = train(tmp_path, tiny_model("mixtral"), **LORA, train_iters=1, merge_lora=False)
    fields = json.loads((trace.checkpoint / "adapter_config.json").read_text())
    assert fields["target_modules"] == ["k_proj", "o_proj", "q_proj", "v_proj"]
    assert "target_parameters" not in fields


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llama", {"target_modules": ["q_proj", "gate_prj"]}, "names gate_prj, .* Did you mean gate_proj"),
        ("llama", {"target_modules": "proj"}, "names proj, which matches no linear layer"),
        ("llama", {"target_modules": "lm_head"}, "name it in `modules_to_save`"),
        ("llama", {"target_modules": []}, "No layer would have an adapter"),
        ("llama", {"target_regex": "q_proj"}, "`target_regex` names q_proj"),
        ("llama", {"target_regex": "(q"}, "no regular expression"),
        ("llama", {"target_parameters": "experts.down_proj"}, "this model has none"),
        ("llama", {"modules_to_save": "embed_token"}, "Did you mean embed_tokens"),
        ("llama", {"modules_to_save": "lm_head"}, "Name both"),
        ("gpt_oss", {"target_modules": "down_proj"}, "`target_parameters`, such as"),
        ("gpt_oss", {"target_parameters": "expert.down_proj"}, "Did you mean experts.down_proj"),
        ("gpt_oss", EXPERTS | {"lora_dropout": 0.1}, "lora_dropout: 0"),
        ("gpt_oss", {"modules_to_save": "mlp"}, "stacked weights cannot be trained whole"),
    ],
)
def test_what_cannot_be_adapted_is_refused_before_the_queue(tmp_path, tiny_model, family, settings, message):
    with pytest.raises(ConfigError, match=message):
        load_checked(write_config(tmp_path, tiny_model(family), **LORA, **settings), ())
