"""Tiny random models of the families that run on transformers' own layers."""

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
FAMILIES = {
    "qwen3_5_text": {},
    "qwen3_5_moe_text": {},
    "qwen3_next": {},
    "deepseek_v3": dict(num_key_value_heads=4, head_dim=8),
    "glm4_moe": {},
    "gpt_oss": {},
    "gemma3_text": ALTERNATING,
    "olmo2": {},
    "olmo3": ALTERNATING,
    "smollm3": {},
    "phi3": {},
}


def config(family, **overrides):
    kind = transformers.CONFIG_MAPPING[family]
    known = kind().to_dict()
    return kind(
        **{name: value for name, value in SMALL.items() if name in known} | FAMILIES.get(family, {}) | overrides
    )


def save_model(folder, family, seed=0, **overrides):
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config(family, **overrides), dtype=torch.float32)
    for name, tensor in model.state_dict().items():
        if tensor.dim() == 1:  # norms, biases and sinks of exactly 0 or 1 would hide a wrong mapping
            tensor += 0.2 * torch.randn_like(tensor)
        if name.endswith("A_log"):
            tensor -= 3  # a long memory
    model.generation_config.eos_token_id = [2, *range(39, 51)]  # so that random completions end at varied lengths
    model.save_pretrained(folder, max_shard_size="100KB")
    tiny.tokenizer().save_pretrained(folder)
    return folder
