"""Mistral: Llama with a sliding window in every layer."""

from suite.models.architecture import Architecture
from suite.models.fields import Fields, decoder, require, same_window


def read(fields: Fields) -> Architecture:
    fields = {"rope_theta": 10_000.0, "sliding_window": 4096, "num_key_value_heads": 8} | fields
    require(fields, layer_types=None)
    return decoder(fields, "Mistral", windows=same_window(fields))
