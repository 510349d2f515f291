"""Mixtral: Mistral with a mixture of experts in every layer."""

from suite.models.architecture import Architecture, MoeNames
from suite.models.fields import Fields, decoder, require, same_window, size


def read(fields: Fields) -> Architecture:
    fields = {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_key_value_heads": 8} | fields
    require(fields, router_jitter_noise=0.0)
    return decoder(
        fields,
        "Mixtral",
        windows=same_window(fields),
        experts=size(fields, "num_local_experts"),
        top_k=size(fields, "num_experts_per_tok"),
        moe_names=MoeNames(block="block_sparse_moe", gate="w1", up="w3", down="w2"),
    )
