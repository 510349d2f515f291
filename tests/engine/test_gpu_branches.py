"""Whole bfloat16 runs on the branches that a GPU takes, against transformers in float32."""

import itertools

import pytest
import torch

from tests.support import collectives, engine_faults, gpu_branches, hosted, nccl_replay, parity
from tests.support.harness import layout, train

pytestmark = pytest.mark.slow
thorough = pytest.mark.thorough

SP = dict(sequence_parallel=True)
LORA = dict(tuner_type="lora", lora_rank=4)
ATTENTION = {"_flash_attention_forward", "_flash_attention_backward", "bmm.dtype"}
ONLY_HOSTED = {"compiled _gated", "compiled _gated_backward", "compiled convolve_token"}
COMPILED = {f"compiled {function.plain.__name__}" for function in gpu_branches.compiled_functions()} - ONLY_HOSTED
OF_EXPERTS = {"compiled _weighted_swiglu", "compiled weighted_swiglu_again", "compiled _add_where_used"}
# Of the relative error. In the two worst cases here, transformers' own in bfloat16 is 0.020 and 0.022.
GRADIENT_BOUND = 0.025
GAP_BOUND = 0.01  # of the mean difference between the sampler's and the trainer's log-probabilities


@pytest.fixture
def run(tmp_path, monkeypatch):
    """By default, one step of GRPO."""

    def start(model, fault=None, **settings):
        probes = ["tests.support.gpu_branches", collectives.PROBE]
        if fault:
            monkeypatch.setenv(engine_faults.VARIABLE, fault)
            probes.append("tests.support.engine_faults")
        defaults = dict(recipe="grpo", torch_dtype="bfloat16", train_iters=1, stall_timeout=400)
        return train(tmp_path, model, probes=probes, **defaults | settings)

    return start


def compiled_for(family):
    names = set(COMPILED)
    if not family.startswith("qwen3"):  # the others have no norm on their heads
        names -= {"compiled _normalize_and_rotate", "compiled normalize_and_rotate_heads"}
    if family == "mistral":  # all its layers have a window
        names.remove("compiled merge_pages")
    if family in ("qwen3_moe", "mixtral"):
        names = names - {"compiled _gate_backward"} | OF_EXPERTS
    return names


def gradient_error(trace):
    """transformers gets the same rounded weights, and the sampler's experts, so that a near tie does not swap them."""
    model = parity.load(trace.config.model.model)
    for weight in model.parameters():
        weight.data.copy_(weight.bfloat16())
    groups = trace.steps[0][0]
    if groups[0].experts is not None:
        parity.replay_experts(model, groups)
    return parity.compare(trace, model=model)[0]["relative gradient"]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        pytest.param("mistral", layout(), id="one"),
        pytest.param("qwen3", layout(tp=2, **SP), id="tp2-sp", marks=thorough),
        pytest.param("llama", layout(pp=2), id="pp2", marks=thorough),
        pytest.param("qwen2", layout(cp=2), id="cp2", marks=thorough),
        pytest.param("qwen3_moe", layout(tp=2, ep=2, beta=0), id="tp2-ep2"),
        pytest.param("mixtral", layout(dp=2, ep=2, beta=0, recompute_granularity="full"), id="ep2", marks=thorough),
        pytest.param("qwen3", layout(tp=2, **LORA), id="lora-tp2", marks=thorough),
    ],
)
def test_gradients_are_near_transformers(tmp_path, run, tiny_model, family, settings):
    trace = run(tiny_model(family), **settings)
    error, (gap,) = gradient_error(trace), trace.column("logprob_gap")
    print(f"relative gradient error {error:.4f}, logprob_gap {gap:.4f}")
    assert error < GRADIENT_BOUND and gap < GAP_BOUND
    nccl_replay.check(trace)

    workers = gpu_branches.ran(tmp_path)
    ran = set(itertools.chain(*workers))
    assert len(workers) == settings["train"]["gpus"] and ran >= ATTENTION | compiled_for(family)
    assert all(calls.count("_flash_attention_backward") > 2 for calls in workers)  # the start-up check makes two
    assert ("_grouped_mm" in ran) == (settings["expert_model_parallel_size"] > 1)
    assert "colliding 16-bit atomics" not in ran
    assert not [log for log in (tmp_path / "run" / "logs").glob("*.log") if "recompile_limit" in log.read_text()]


@thorough
def test_gathered_tokens_gradients_are_near_transformers(run, tiny_model):
    model = tiny_model("qwen3_moe", num_experts=16, num_experts_per_tok=8, norm_topk_prob=True)
    trace = run(model, **layout(dp=4, ep=4, beta=0))
    error = gradient_error(trace)
    print(f"relative gradient error {error:.4f}")
    assert error < GRADIENT_BOUND
    nccl_replay.check(trace)


# Every token takes every expert, since SFT has no sampled routing to replay, and a near tie would swap two.
EVERY_EXPERT = dict(num_experts_per_tok=4)
EVERY_GROUP = EVERY_EXPERT | dict(topk_group=2)
FULL = dict(recompute_granularity="full")
# Norms after the blocks amplify rounding: at five layers, transformers' own error in bfloat16 is 0.03 to 0.04.
TWO_KINDS = dict(num_hidden_layers=2, layer_types=["sliding_attention", "full_attention"])
SHALLOW = {"gemma3_text": TWO_KINDS, "olmo2": dict(num_hidden_layers=2), "olmo3": TWO_KINDS}


@pytest.mark.parametrize(
    ("family", "changes", "settings"),
    [
        pytest.param(family, changes, settings, id=f"{family}-{name}", marks=[] if family == "gpt_oss" else thorough)
        for family, changes, name, settings in [
            ("qwen3_5_text", {}, "tp2-sp", layout(tp=2, **SP)),
            ("qwen3_5_moe_text", EVERY_EXPERT, "cp2-ep2", layout(cp=2, ep=2)),
            ("qwen3_next", EVERY_EXPERT, "recompute", layout(**FULL)),
            ("deepseek_v3", EVERY_GROUP, "tp2-ep2", layout(tp=2, ep=2)),
            ("glm4_moe", EVERY_GROUP, "pp2", layout(pp=2)),
            ("gpt_oss", EVERY_EXPERT, "one", layout()),
            ("gemma3_text", {}, "cp2", layout(cp=2)),
            ("olmo2", {}, "tp2-sp", layout(tp=2, **SP)),
            ("olmo3", {}, "recompute", layout(**FULL)),
            ("smollm3", {}, "lora", layout(**LORA)),
            ("phi3", {}, "one", layout()),
        ]
    ],
)
@pytest.mark.parametrize("recipe", ["sft", pytest.param("grpo", marks=thorough)])
def test_hosted_gradients_are_near_transformers(tmp_path, run, family, changes, settings, recipe):
    model = hosted.save_model(tmp_path / "model", family, **changes, **SHALLOW.get(family, {}))
    trace = run(model, recipe=recipe, **settings)
    error = gradient_error(trace)
    print(f"relative gradient error {error:.4f}")
    assert error < GRADIENT_BOUND
    assert recipe == "sft" or trace.column("logprob_gap")[0] < GAP_BOUND
    nccl_replay.check(trace)

    workers = gpu_branches.ran(tmp_path)
    ran = set(itertools.chain(*workers))
    assert all(calls.count("_flash_attention_backward") > 4 for calls in workers)  # the start-up check makes four
    assert all(calls.count("chunk_gated_delta_rule") > 1 for calls in workers) == family.startswith("qwen3")
    assert ("_grouped_mm" in ran) == bool(changes)
    assert "colliding 16-bit atomics" not in ran
    assert not [log for log in (tmp_path / "run" / "logs").glob("*.log") if "recompile_limit" in log.read_text()]


@thorough
@pytest.mark.parametrize("family", hosted.FAMILIES)
def test_hosted_samples_and_their_gradients_are_near_transformers(tmp_path, run, family):
    model = hosted.save_model(tmp_path / "model", family, **SHALLOW.get(family, {}))
    trace = run(model, beta=0, max_tokens_per_microbatch=256)
    error, (gap,) = gradient_error(trace), trace.column("logprob_gap")
    print(f"{family}: relative gradient error {error:.4f}, logprob_gap {gap:.4f}")
    assert error < GRADIENT_BOUND and gap < GAP_BOUND
    (calls,) = gpu_branches.ran(tmp_path)
    assert set(calls) >= ATTENTION and "colliding 16-bit atomics" not in calls
    assert not [log for log in (tmp_path / "run" / "logs").glob("*.log") if "recompile_limit" in log.read_text()]


def test_a_window_that_is_one_token_too_wide_is_caught(run, tiny_model):
    assert gradient_error(run(tiny_model("mistral"), "wide window", recipe="sft")) > 5 * GRADIENT_BOUND


@pytest.mark.parametrize("fault", [None, pytest.param("atomic sums", marks=thorough)])
def test_two_passes_of_an_moe_over_the_same_weights_are_bit_identical(run, tiny_model, fault):
    """Both steps take all the rows, at a rate that moves no weight. A sum of only two experts would have no order."""
    model = tiny_model("qwen3_moe", num_experts=16, num_experts_per_tok=4, num_hidden_layers=2)
    trace = run(model, fault, recipe="sft", train_iters=2, global_batch_size=16, lr=1e-30)
    first, second = (torch.cat([values.flatten() for *_, values in trace.gradients(step)]) for step in (1, 2))
    assert first.isfinite().all() and first.any()
    assert torch.equal(first, second) == (fault is None)
    assert (len(set(trace.column("loss"))) == 1) == (fault is None)


@thorough
def test_a_float32_router_reaches_the_trainer_the_reference_and_the_sampler(run, tiny_model):
    trace = run(tiny_model("mixtral"), "no 16-bit router", moe_router_dtype="fp32", beta=1e-9, sleep_level=1)
    assert gradient_error(trace) < GRADIENT_BOUND
