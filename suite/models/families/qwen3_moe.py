"""Qwen3-MoE: Qwen3 with a mixture of experts in every layer."""

from suite.models.architecture import Architecture
from suite.models.fields import Fields, decoder, require, size


def read(fields: Fields) -> Architecture:
    fields = {"rope_theta": 10_000.0, "num_key_value_heads": 4} | fields
    require(fields, attention_bias=False, decoder_sparse_step=1, mlp_only_layers=[], use_sliding_window=False)
    return decoder(
        fields,
        "Qwen3Moe",
        ffn="moe_intermediate_size",
        qk_norm=True,
        experts=size(fields, "num_local_experts" if "num_local_experts" in fields else "num_experts"),
        top_k=size(fields, "num_experts_per_tok"),
        normalize_top_k=bool(fields.get("norm_topk_prob", False)),
    )
