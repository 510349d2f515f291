"""Layouts by families: the loss, every gradient and the weights after two steps equal transformers'."""

import itertools

import pytest
import torch

from tests.support import collectives, nccl_replay, parity
from tests.support.harness import layout, train

SP = dict(sequence_parallel=True)
FULL = dict(recompute_granularity="full")
OVERLAP = dict(overlap_grad_reduce=True, overlap_param_gather=True)
PAGED = dict(offload_model=True, offload_optimizer=True, sleep_level=1)
DENSE, SPARSE = ["llama", "mistral", "qwen2", "qwen3"], ["qwen3_moe", "mixtral"]

# The models have five layers, so no pipeline divides them evenly, and 101 tokens, so no TP size does.
TABLE = {
    "one": (layout(), DENSE + SPARSE),
    "dp2": (layout(dp=2), ["llama", "qwen3"]),
    "dp2-overlap-paged": (layout(dp=2, **OVERLAP, **PAGED), ["qwen2"]),
    "tp2": (layout(tp=2, recompute_granularity="none"), ["qwen2", "qwen3"]),
    "tp2-sp-recompute": (layout(tp=2, **SP, **FULL), ["llama", "mixtral"]),
    "tp4-beyond-kv-heads": (layout(tp=4, **SP), ["qwen3"]),
    "pp2": (layout(pp=2, decoder_first_pipeline_num_layers=1), ["llama", "mistral"]),
    "pp4": (layout(pp=4, **FULL, recompute_method="block"), ["qwen3"]),
    "interleaved": (layout(pp=2, vpp=2, **FULL, recompute_num_layers=2), ["llama", "qwen3_moe"]),
    "interleaved-dp2-overlap": (layout(pp=2, vpp=2, dp=2, **OVERLAP), ["qwen2"]),
    "cp2": (layout(cp=2), ["mistral", "qwen3_moe"]),
    "tp2-cp2": (layout(tp=2, cp=2, **SP), ["qwen2"]),
    "ep2": (layout(dp=2, ep=2), SPARSE),
    "tp2-ep2-dp2-overlap": (layout(tp=2, dp=2, ep=2, **OVERLAP), ["qwen3_moe"]),
    "tp2-pp2-dp2": (layout(tp=2, pp=2, dp=2, **SP), ["qwen3"]),
    "pp2-cp2-ep2": (layout(pp=2, cp=2, ep=2, **FULL), ["mixtral"]),
}
# These run on transformers' own layers. Each meets TP with SP, paging, PP with and without interleaving, CP,
# recomputation and LoRA, and EP if it has experts, which also turn SP on.
HOSTED_DENSE = ["qwen3_5_text", "gemma3_text", "olmo2", "olmo3", "smollm3", "phi3"]
HOSTED_SPARSE = ["deepseek_v3", "qwen3_5_moe_text", "qwen3_next", "glm4_moe", "gpt_oss"]
BLOCK = FULL | dict(recompute_method="block", recompute_num_layers=2)  # the other layers gather their inputs again
LORA = dict(tuner_type="lora", lora_rank=4)
EXPERTS = dict(target_parameters=["experts.gate_up_proj", "experts.down_proj"])
HOSTED_TABLE = {
    "tp2-sp-block-paged": (layout(tp=2, **SP, **BLOCK, **PAGED), HOSTED_DENSE),
    "tp2-ep2-block-paged": (layout(tp=2, ep=2, **BLOCK, **PAGED), HOSTED_SPARSE),
    "interleaved-cp2-overlap": (layout(pp=2, vpp=2, cp=2, **OVERLAP), HOSTED_DENSE),
    "interleaved-cp2-ep2-overlap": (layout(pp=2, vpp=2, cp=2, ep=2, **OVERLAP), HOSTED_SPARSE),
    # At the default alpha, Adam's first update turns rounding of 3e-7 into 1.2e-5 in DeltaNet's second gradient.
    "pp2-recompute-lora": (layout(pp=2, **FULL, **LORA, lora_alpha=8), HOSTED_DENSE),
    "pp2-recompute-lora-experts": (layout(pp=2, **FULL, **LORA, **EXPERTS), HOSTED_SPARSE),
    "tp2-cp2-one-run": (layout(tp=2, cp=2, **FULL, recompute_num_layers=5), ["qwen3_5_text", "gpt_oss"]),
    "tp4-beyond-kv-heads": (layout(tp=4), ["olmo3", "phi3"]),
}
HOSTED_IN_CI = {
    "strict-tp2-sp-block-paged-olmo2-sft",
    "plain-tp2-ep2-block-paged-deepseek_v3-grpo",
    "plain-interleaved-cp2-overlap-qwen3_5_text-sft",
    "plain-tp2-cp2-one-run-gpt_oss-sft",
}
QUICK = {("one", "llama"), ("dp2", "qwen3")}
# The strict check more than doubles a run's time, and CI takes these layouts through it in smaller parts.
LARGE = {
    "tp4-beyond-kv-heads", "pp4", "interleaved-dp2-overlap", "tp2-cp2", "tp2-ep2-dp2-overlap", "pp2-cp2-ep2",
}  # fmt: skip


def cases():
    """CI takes each layout through strict SFT of its first family, and plain GRPO of the others or the only one."""
    for name, (settings, families) in TABLE.items():
        for family, recipe, strict in itertools.product(families, ["sft", "grpo"], [False, True]):
            if strict:
                in_ci = recipe == "sft" and family == families[0] and name not in LARGE
            else:
                in_ci = recipe == "grpo" and family in (families[1:] or families)
            marks = [] if (name, family) in QUICK else [pytest.mark.slow]
            if not in_ci:
                marks.append(pytest.mark.thorough)
            title = f"{'strict' if strict else 'plain'}-{name}-{family}-{recipe}"
            yield pytest.param(settings, family, recipe, strict, id=title, marks=marks)


def hosted_cases():
    for name, (settings, families) in HOSTED_TABLE.items():
        for family, recipe, strict in itertools.product(families, ["sft", "grpo"], [False, True]):
            title = f"{'strict' if strict else 'plain'}-{name}-{family}-{recipe}"
            marks = [pytest.mark.slow] if title in HOSTED_IN_CI else [pytest.mark.slow, pytest.mark.thorough]
            yield pytest.param(settings, family, recipe, strict, id=f"hosted-{title}", marks=marks)


@pytest.mark.parametrize(("settings", "family", "recipe", "strict"), [*cases(), *hosted_cases()])
def test_training_equals_transformers(tmp_path, tiny_model, settings, family, recipe, strict):
    settings = {key: value for key, value in settings.items() if recipe == "grpo" or key != "sleep_level"}
    trace = train(tmp_path, tiny_model(family), strict, probes=[collectives.PROBE], recipe=recipe, **settings)
    nccl_replay.check(trace)
    reference = parity.assert_matches(trace)

    ids = torch.arange(3, 30)[None]
    saved = parity.load(f"{trace.checkpoint}-merged" if trace.config.lora.enabled else trace.checkpoint)
    torch.testing.assert_close(saved(ids).logits, reference(ids).logits, atol=1e-3, rtol=0)
    if recipe == "grpo":
        assert max(trace.column("logprob_gap")) < 1e-4
