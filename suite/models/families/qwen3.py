"""Qwen3: queries and keys are normalised per head."""

from suite.models.architecture import Architecture
from suite.models.families.qwen2 import windows
from suite.models.fields import Fields, decoder, require


def read(fields: Fields) -> Architecture:
    fields = {"rope_theta": 10_000.0, "head_dim": 128, "num_key_value_heads": 32} | fields
    require(fields, attention_bias=False)
    return decoder(fields, "Qwen3", qk_norm=True, windows=windows(fields))
