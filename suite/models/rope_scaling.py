"""Stretching a model's positions: what the keys `rope_scaling` and `max_model_len` change in its config.json."""

import math

from suite.common.errors import ConfigError
from suite.models.fields import Fields, size

# These describe the rotation itself, so they outlive a change of scaling.
_KEPT = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")


def rope_changes(fields: Fields, scaling: Fields, length: int | None) -> Fields:
    """The top-level fields to replace. `scaling` has a `rope_type`; without a `factor`, that follows from `length`."""
    if text := fields.get("text_config"):
        return {"text_config": text | rope_changes(text, scaling, length)}
    key = "rope_parameters" if fields.get("rope_parameters") and not fields.get("rope_scaling") else "rope_scaling"
    stored: Fields = fields.get(key) or {}
    own: Fields = stored.get("full_attention", stored)  # layers with a window see no farther than before
    original = scaling.get("original_max_position_embeddings") or _unscaled_length(fields, own)
    factor = float(scaling.get("factor") or math.ceil((length or original) / original))
    reach = int(original * factor)
    if length and length > reach:
        problem = f"`max_model_len: {length}` is beyond the {reach} positions that `rope_scaling` gives"
        raise ConfigError(f"{problem} ({factor:g} x {original}). Raise its `factor`, or remove that.")

    rope = {name: own[name] for name in _KEPT if name in own} | scaling | {"factor": factor}
    if scaling["rope_type"] in ("yarn", "llama3", "longrope"):
        rope["original_max_position_embeddings"] = original
    # Dynamic scaling sets in beyond `max_position_embeddings`.
    positions = original if scaling["rope_type"] == "dynamic" else reach
    return {key: rope if own is stored else stored | {"full_attention": rope}, "max_position_embeddings": positions}


def _unscaled_length(fields: Fields, rope: Fields) -> int:
    name = "original_max_position_embeddings"
    if stated := fields.get(name) or rope.get(name):
        return stated
    linear = "linear" in (rope.get("rope_type"), rope.get("type"))
    return int(size(fields, "max_position_embeddings") / (rope["factor"] if linear else 1))
