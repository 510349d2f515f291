"""Tiny random models of the families that run on transformers' own layers."""

import copy

import torch
import transformers

from tests.support import tiny

# Windows and budgets are small, since large ones hide faults. No pipeline divides five layers evenly.
SMALL = dict(
    vocab_size=tiny.VOCAB, hidden_size=32, intermediate_size=48, num_hidden_layers=5, num_attention_heads=4,
    num_key_value_heads=2, head_dim=16, max_position_embeddings=256, initializer_range=0.1, pad_token_id=None,
    bos_token_id=None, eos_token_id=2, sliding_window=6, num_experts=4, num_local_experts=4, n_routed_experts=4,
    num_experts_per_tok=2, moe_intermediate_size=24, shared_expert_intermediate_size=24, first_k_dense_replace=1,
    n_group=2, topk_group=1, kv_lora_rank=16, q_lora_rank=24, qk_rope_head_dim=8, qk_nope_head_dim=16, v_head_dim=16,
    linear_key_head_dim=8, linear_value_head_dim=8, linear_num_key_heads=4, linear_num_value_heads=8,
)  # fmt: skip
ALTERNATING = dict(layer_types=["sliding_attention", "full_attention"] * 2 + ["sliding_attention"])
ROPE = dict(rope_type="default", rope_theta=100.0)  # every frequency turns within a short sequence
YARN = ROPE | dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=64)
LONG_ROPE = ROPE | dict(rope_type="longrope", short_factor=[1.0, 1.2, 1.5], long_factor=[2.0, 3.0, 5.0])
PARTIAL_ROPE = ROPE | dict(partial_rotary_factor=0.5)
M_ROPE = PARTIAL_ROPE | dict(mrope_section=[2, 1, 1], mrope_interleaved=True)
# A random DeltaNet head's output can be near 0, where a norm with a small epsilon magnifies float32's rounding.
DELTA_NET = dict(rms_norm_eps=1e-2)
FAMILIES = {
    "qwen3_5_text": DELTA_NET | dict(rope_parameters=M_ROPE),
    "qwen3_5_moe_text": DELTA_NET | dict(rope_parameters=M_ROPE),
    "qwen3_next": DELTA_NET | dict(rope_parameters=PARTIAL_ROPE, mlp_only_layers=[0]),
    "deepseek_v3": dict(num_key_value_heads=4, head_dim=8, rope_parameters=YARN | dict(mscale=1.0, mscale_all_dim=1.0)),
    "glm4_moe": dict(head_dim=16, rope_parameters=PARTIAL_ROPE, attention_bias=True, use_qk_norm=True),
    "gpt_oss": dict(rope_parameters=YARN | dict(truncate=False)),
    "gemma3_text": ALTERNATING | dict(
        query_pre_attn_scalar=24,
        rope_parameters=dict(
            sliding_attention=ROPE, full_attention=dict(rope_type="linear", rope_theta=1000.0, factor=2.0)
        ),
    ),
    "olmo2": {},
    "olmo3": ALTERNATING | dict(rope_parameters=dict(sliding_attention=ROPE, full_attention=YARN)),
    "smollm3": dict(no_rope_layer_interval=2),
    # Its sequences get the short factors, unless a test lowers `original_max_position_embeddings`.
    "phi3": dict(
        rope_parameters=LONG_ROPE | dict(partial_rotary_factor=0.75),
        original_max_position_embeddings=256,
        max_position_embeddings=1024,
    ),
}  # fmt: skip


def config(family, **overrides):
    kind = transformers.CONFIG_MAPPING[family]
    known = kind().to_dict()
    fields = {name: value for name, value in SMALL.items() if name in known} | FAMILIES.get(family, {}) | overrides
    return kind(**copy.deepcopy(fields))


def model(family, seed=0, **overrides):
    """In float32, on transformers' eager code."""
    torch.manual_seed(seed)
    options = dict(dtype=torch.float32, attn_implementation="eager", experts_implementation="eager")
    made = transformers.AutoModelForCausalLM.from_config(config(family, **overrides), **options)
    for name, tensor in made.state_dict().items():
        if tensor.dim() == 1:  # norms, biases and sinks of exactly 0 or 1 would hide a wrong mapping
            tensor += 0.2 * torch.randn_like(tensor)
        if name.endswith("A_log"):
            tensor -= 3  # a long memory
    return made.eval()


def save_model(folder, family, seed=0, **overrides):
    made = model(family, seed, **overrides)
    made.generation_config.eos_token_id = [2, *range(39, 51)]  # so that random completions end at varied lengths
    made.save_pretrained(folder, max_shard_size="100KB")
    tiny.tokenizer().save_pretrained(folder)
    return folder
