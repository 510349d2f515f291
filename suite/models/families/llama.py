"""Llama 2 and 3.x, and models that reuse the architecture, such as SmolLM2."""

from suite.models.architecture import Architecture
from suite.models.fields import Fields, decoder, require


def read(fields: Fields) -> Architecture:
    require(fields, attention_bias=False, mlp_bias=False)
    return decoder({"rope_theta": 10_000.0} | fields, "Llama")
