"""Qwen2 and Qwen2.5: biases on queries, keys and values, and an optional window in the upper layers."""

from suite.models.architecture import Architecture
from suite.models.fields import Fields, decoder, size


def windows(fields: Fields) -> tuple[int | None, ...]:
    window = fields.get("sliding_window", 4096) if fields.get("use_sliding_window") else None
    if kinds := fields.get("layer_types"):
        return tuple(window if kind == "sliding_attention" else None for kind in kinds)
    first = fields.get("max_window_layers", 28)
    return tuple(window if layer >= first else None for layer in range(size(fields, "num_hidden_layers")))


def read(fields: Fields) -> Architecture:
    fields = {"rope_theta": 10_000.0, "num_key_value_heads": 32} | fields
    return decoder(fields, "Qwen2", qkv_bias=True, windows=windows(fields))
