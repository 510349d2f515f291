"""The planner's estimate beside the peaks that the strict host/device check measures."""

import functools
import json
import random
import string
import tempfile
from pathlib import Path

from suite.config.architectures import run_architecture
from suite.memory.rank import device_peaks, ranks
from tests.support import hosted, tiny
from tests.support.harness import layout, train

TOLERANCE = 0.2
# Qwen3-8B's proportions at 1/32 of its width, and rows that give weights and activations a like share.
SHAPE = dict(
    hidden_size=128, intermediate_size=384, head_dim=16, num_attention_heads=8, num_key_value_heads=2,
    num_hidden_layers=4, vocab_size=2048, max_position_embeddings=1024,
)  # fmt: skip
EXPERTS = dict(num_experts=8, num_experts_per_tok=2, moe_intermediate_size=96)
PROMPT, COMPLETION, LENGTH = 48, 16, 64
PAGED = dict(offload_model=True, offload_optimizer=True, offload_teacher_model=True, sleep_level=1)
BF16, LORA, FULL = dict(torch_dtype="bfloat16"), dict(tuner_type="lora"), dict(recompute_granularity="full")
MOE, LONG = dict(family="qwen3_moe"), dict(max_tokens_per_microbatch=2048, global_batch_size=32)
CACHE = dict(recipe="grpo", rollout={"gpus": 1}, max_completion_length=80, global_batch_size=64)
HOSTED = BF16 | dict(model_impl="transformers")
# For the families that only transformers' layers run: the fields that they have beyond SHAPE.
OWN_SHAPES = {
    "qwen3_5_text": dict(linear_key_head_dim=16, linear_value_head_dim=16),
    "gpt_oss": dict(num_local_experts=8, intermediate_size=128),
    "deepseek_v3": dict(num_key_value_heads=8, head_dim=8, n_routed_experts=8, moe_intermediate_size=96),
    "gemma3_text": dict(layer_types=["sliding_attention", "full_attention"] * 2),
}
YES_NO = dict(generative_reranker_positive_token="y", generative_reranker_negative_token="n")
CASES = {
    "sft": {},
    "sft-bf16": BF16,
    "sft-long": BF16 | LONG,
    "sft-llama": BF16 | dict(family="llama"),
    "sft-vocabulary": BF16 | dict(shape=dict(vocab_size=32_768)),
    "sft-deep": BF16 | dict(shape=dict(num_hidden_layers=12, tie_word_embeddings=False)),
    "sft-short": BF16 | dict(max_tokens_per_microbatch=64, global_batch_size=2),
    "sft-lora": BF16 | LORA,
    "sft-recompute": BF16 | FULL | LONG,
    "sft-recompute-block": FULL | LONG | dict(recompute_method="block", recompute_num_layers=2),
    "sft-paged": BF16 | PAGED,
    "sft-cpu-offload": BF16 | dict(optimizer_cpu_offload=True, max_tokens_per_microbatch=64, global_batch_size=2),
    "sft-dp2": BF16 | layout(dp=2),
    "sft-tp2": BF16 | layout(tp=2),
    "sft-tp2-sp-lora": BF16 | LORA | layout(tp=2, sequence_parallel=True),
    "sft-pp2": BF16 | layout(pp=2),
    "sft-pp2-vpp2": BF16 | layout(pp=2, vpp=2) | dict(global_batch_size=32),
    "sft-cp2": BF16 | layout(cp=2),
    "moe": BF16 | MOE,
    "moe-ep2": BF16 | MOE | layout(ep=2, dp=2),
    "moe-tp2-ep2-recompute": BF16 | MOE | FULL | layout(tp=2, ep=2),
    "moe-lora": BF16 | MOE | LORA,
    "pretrain": dict(recipe="pretrain"),
    "dpo": BF16 | dict(recipe="dpo"),
    "dpo-lora": LORA | dict(recipe="dpo", recompute_granularity="none"),
    "kto": BF16 | dict(recipe="kto"),
    "rm": BF16 | dict(recipe="rm"),
    "embedding": BF16 | dict(recipe="embedding"),
    "reranker": BF16 | dict(recipe="reranker", loss_type="listwise_reranker"),
    "generative_reranker": BF16 | dict(recipe="generative_reranker", **YES_NO),
    "grpo": BF16 | dict(recipe="grpo"),
    "grpo-paged": BF16 | PAGED | dict(recipe="grpo"),
    "grpo-paged-lora": BF16 | PAGED | LORA | dict(recipe="grpo", sleep_level=2),
    "grpo-paged-moe-ep2": BF16 | PAGED | MOE | layout(ep=2, dp=2) | dict(recipe="grpo"),
    "grpo-cache": BF16 | CACHE,
    "grpo-apart": BF16 | dict(recipe="grpo", rollout={"gpus": 1}),
    "ppo-paged": BF16 | PAGED | dict(recipe="ppo", num_ppo_epochs=1, global_batch_size=32),
    "gkd-paged": BF16 | PAGED | dict(recipe="gkd", lmbda=1),
    "gkd-seq-kd": BF16 | PAGED | dict(recipe="gkd", lmbda=0, seq_kd=True),
    "gkd-apart": BF16 | dict(recipe="gkd", lmbda=1, teacher={"gpus": 2, "tensor_model_parallel_size": 2}),
    "hosted-sft": HOSTED,
    "hosted-moe": HOSTED | MOE,
    "hosted-grpo": HOSTED | dict(recipe="grpo"),
    "gemma-tp2": BF16 | layout(tp=2) | dict(family="gemma3_text"),
    "deepseek-pp2": BF16 | layout(pp=2) | dict(family="deepseek_v3"),
    "deepseek-cache": BF16 | CACHE | dict(family="deepseek_v3"),
    "gpt-oss-lora": BF16 | LORA | dict(family="gpt_oss"),
    "qwen3.5": BF16 | dict(family="qwen3_5_text"),
    "qwen3.5-cache": BF16 | CACHE | dict(family="qwen3_5_text"),
}
# The spy's moments. A verb that never exceeds what the one before it left on the device has no peak to compare.
PHASES = {"load": ["load"], "policy": ["train", "update"], "critic": ["critic", "update"]} | {
    name: [name] for name in ("generate", "publish", "reference", "teacher", "save")
}


@functools.cache
def _model(folder, family, **changes):
    if family in OWN_SHAPES:
        return hosted.save_model(Path(tempfile.mkdtemp(dir=folder)), family, **SHAPE | OWN_SHAPES[family] | changes)
    shape = SHAPE | (EXPERTS if family == "qwen3_moe" else {}) | changes
    return tiny.save_model(Path(tempfile.mkdtemp(dir=folder)), family, **shape)


def _write_rows(path, recipe):
    """Rows of the greatest length, as the estimate assumes. The template adds 13 tokens to a chat."""
    rng = random.Random(0)

    def text(size):
        return "".join(rng.choices(string.ascii_lowercase, k=size))

    def row():
        prompt = [{"role": "user", "content": text(PROMPT - 8 if recipe in ("grpo", "ppo", "gkd") else 4)}]
        chat = [*prompt, {"role": "assistant", "content": text(LENGTH - 14)}]
        if recipe in ("embedding", "reranker", "generative_reranker"):
            size = LENGTH - 2 if recipe == "embedding" else 400
            query = text(size if recipe == "embedding" else 4)
            return {"query": query, "positives": [text(size)], "negatives": [text(size) for _ in range(7)]}
        return {
            "pretrain": {"text": text(LENGTH - 1)},
            "sft": {"messages": chat},
            "kto": {"messages": chat, "label": rng.random() < 0.5},
            **{name: {"messages": chat, "rejected_response": text(LENGTH - 14)} for name in ("dpo", "rm")},
        }.get(recipe, {"messages": prompt, "answer": "1"})

    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row()) + "\n" for _ in range(64)))
    return path


def compare(folder, name):
    """For each pool, each phase's measured and estimated bytes. `peak` is the most of all phases."""
    settings = dict(CASES[name])
    model = _model(folder, settings.pop("family", "qwen3"), **settings.pop("shape", {}))
    recipe = settings.get("recipe", "sft")
    values = dict(device="cpu", train_iters=1, global_batch_size=16, max_tokens_per_microbatch=512, max_length=LENGTH)
    values |= dict(
        weight_bucket_mb=0.25, offload_bucket_mb=1, dataset=_write_rows(folder / name / "rows.jsonl", recipe)
    )
    if recipe in ("grpo", "ppo", "gkd"):
        values |= dict(max_length=PROMPT, max_completion_length=COMPLETION, global_batch_size=32)
    if recipe == "embedding":
        values |= dict(global_batch_size=2)
    if "reranker" in recipe:  # its template is long, so the documents are cut to length
        values |= dict(global_batch_size=2, max_length=384, max_negative_samples=1, truncation_strategy="right")
    if recipe == "gkd":
        values["teacher_model"] = _model(folder, "qwen3", hidden_size=192, intermediate_size=768)
    trace = train(folder / name, model, strict=True, tensors=False, **values | settings)
    config = trace.config
    models = {part: run_architecture(config, Path(source)) for part, source in config.models.items()}
    return {pool.name: _compare_pool(trace, pool, ranks(config, models, pool)) for pool in config.pools}


def _compare_pool(trace, pool, workers):
    estimates, peaks, highest = device_peaks(workers), {}, 0
    for rank in range(pool.gpus):
        before = 0
        for event in trace.events(f"{pool.name}-{rank}"):
            highest = max(highest, event["peak"])
            if event["moment"].startswith("after "):
                verb = event["moment"].removeprefix("after ")
                if verb in PHASES:
                    peaks[verb] = max(peaks.get(verb, ()), (event["peak"], event["peak"] > before))
                before = event["live"]
    found = {
        PHASES[verb][0]: (peak, max(estimates[phase] for phase in PHASES[verb]))
        for verb, (peak, its_own) in peaks.items()
        if its_own
    }
    return found | {"peak": (highest, max(estimates.values()))}


def main(names):
    errors = {"peak": [], "phase": []}
    with tempfile.TemporaryDirectory() as folder:
        for name in names or CASES:
            for pool, phases in compare(Path(folder), name).items():
                measured, own = phases["peak"][0], {phase: b / a - 1 for phase, (a, b) in phases.items()}
                listed = "  ".join(f"{phase} {error:+.0%}" for phase, error in reversed(own.items()))
                print(f"{name:24}{pool:8}{measured / 2**20:6.1f} MiB  {listed}", flush=True)
                errors["peak"].append(own.pop("peak"))
                errors["phase"] += own.values()
    for kind, found in errors.items():
        mean = sum(map(abs, found)) / len(found)
        print(f"{len(found)} {kind}s: from {min(found):+.0%} to {max(found):+.0%}, {mean:.1%} off on average")
    return int(max(map(abs, errors["peak"])) > TOLERANCE)
