"""The fields of config.json that the hand-written families share. Defaults are those of transformers' classes."""

import math
from typing import Any

from suite.common.errors import ConfigError
from suite.models.architecture import Architecture

Fields = dict[str, Any]


class NotHandWritten(Exception):
    """The config asks for maths that only transformers' layers have."""


def require(fields: Fields, **handled: Any) -> None:
    """These fields change the maths, and the hand-written layers handle one value of each."""
    if any(fields.get(name) not in (None, value) for name, value in handled.items()):
        raise NotHandWritten


def size(fields: Fields, name: str) -> int:
    value = fields.get(name)
    if type(value) is not int or value < 1:
        raise ConfigError(f"`{name}` is {value!r}, not a positive whole number. Repair the file.")
    return value


def decoder(fields: Fields, family: str, *, ffn: str = "intermediate_size", **specific: Any) -> Architecture:
    """A pre-norm decoder with RMSNorm, rotary positions, grouped queries and SwiGLU."""
    require(fields, hidden_act="silu", rope_interleaved=False)
    hidden, heads, layers = (size(fields, name) for name in ("hidden_size", "num_attention_heads", "num_hidden_layers"))
    head_dim = fields.get("head_dim") or hidden // heads
    shared = {
        "family": family,
        "vocab": size(fields, "vocab_size"),
        "hidden": hidden,
        "ffn": size(fields, ffn),
        "layers": layers,
        "heads": heads,
        "kv_heads": fields.get("num_key_value_heads") or heads,
        "head_dim": head_dim,
        "norm_eps": fields.get("rms_norm_eps", 1e-6),
        "max_positions": size(fields, "max_position_embeddings"),
        "tied": bool(fields.get("tie_word_embeddings", False)),
        "rope_frequencies": _rope_frequencies(fields, head_dim),
        "windows": (None,) * layers,
    }
    return Architecture(**shared | specific)


def same_window(fields: Fields) -> tuple[int | None, ...]:
    return (fields.get("sliding_window"),) * size(fields, "num_hidden_layers")


def _rope_frequencies(fields: Fields, head_dim: int) -> tuple[float, ...]:
    """transformers 5 writes `rope_parameters`; earlier files have `rope_theta` and `rope_scaling`.

    transformers' own functions need torch, which `plan` must not import, so the scaling is written out here.
    """
    rope = fields.get("rope_scaling") or fields.get("rope_parameters") or {}
    require(fields, partial_rotary_factor=1.0)
    require(rope, partial_rotary_factor=1.0, full_attention=None)
    theta = rope.get("rope_theta") or fields["rope_theta"]
    plain = [theta ** (-index / head_dim) for index in range(0, head_dim, 2)]
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind == "default":
        return tuple(plain)
    if kind == "linear":
        return tuple(frequency / rope["factor"] for frequency in plain)
    if kind == "llama3":
        return tuple(_llama3(frequency, rope) for frequency in plain)
    raise NotHandWritten


def _llama3(frequency: float, rope: Fields) -> float:
    """Slow frequencies are divided by the factor, fast ones are kept, and those between are blended."""
    turns = rope["original_max_position_embeddings"] * frequency / (2 * math.pi)
    kept = (turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])
    kept = min(max(kept, 0.0), 1.0)
    return frequency * (kept + (1 - kept) / rope["factor"])
