"""A small copy of a config, with its pattern of layers and every feature that it turns on.

Fields are told apart by the words in their names. A large number of unknown meaning is made small too: it may be a
window or a budget, and one that is longer than the check's sequences would hide a fault.
"""

import math
import re
from typing import Any

from suite.hosted.build import has_tower, read_config

VOCAB = 128
ORDINARY_TOKENS = range(3, 120)  # the special ones are moved outside
ORIGINAL_POSITIONS = 14  # where RoPE's scaling starts
_HIDDEN, _HEADS, _HEAD_DIM = 64, 4, 16
_LARGEST_KEPT = 16

Fields = dict[str, Any]

# The first pattern that a field's name contains gives its value.
_FIXED = [
    (r"(?<!type_)vocab", VOCAB),
    (r"original_max_position", ORIGINAL_POSITIONS),
    (r"max_(target_)?position|n_positions|n_ctx|max_seq|context_length|max_length", 128),
    (r"qk_rope_head_dim|rotary_dim", 8),
    (r"index.*(?<!kv_)heads", 16),  # with fewer, an indexer's rectified scores tie at 0
    (r"d_ssm", 2 * _HIDDEN),
]
# Or else the largest value that it may have. None keeps the value.
_LIMITS = [
    (r"hidden_size_per_layer", 8),
    (r"topk_blocks|index_compression", 2),
    (r"block_size", 4),
    (r"layers?(_|$)|_blocks$|pattern|first_k", None),
    (r"window|local_attention", 6),
    (r"topk_group", 1),
    (r"n_?groups?$|expert_group|o_groups|shared_experts$", 2),
    (r"experts_per_tok|top_k|moe_topk|moe_k$", 2),
    (r"experts$|expert_num", 8),
    (r"intermediate_size|ffn|d_inner|d_?ff$|dim_ff", 32),
]
_HEAD_DIMS = r"head_?dim|d_head|dim_head|head_size|kv_channels"
_KV_HEADS = r"key_value_heads|kv_(n_)?heads|query_groups"


def shrink(config: Any) -> Any:
    fields = config.to_dict()
    small = _shrunken(fields, {})
    return read_config(_with_running_tower(small) if has_tower(config) else small)


def _with_running_tower(small: Fields) -> Fields:
    """It has two layers, and makes four tokens of a square image where it pools its patches."""
    vision = small["vision_config"]
    sizes = {
        "depth": 2,
        "num_hidden_layers": 2,
        "patch_size": 2,
        "image_size": 4 * small.get("scale_factor", 2),
        "num_position_embeddings": 16,
        "window_size": 8,
        "fullatt_block_indexes": [1],
        "deepstack_visual_indexes": list(range(len(vision.get("deepstack_visual_indexes") or ())))[:2],
        "out_hidden_size": _HIDDEN,
    }
    tokens = {"mm_tokens_per_image": 4} if "mm_tokens_per_image" in small else {}
    return small | tokens | {"vision_config": vision | {name: sizes[name] for name in sizes.keys() & vision.keys()}}


def with_layers(config: Any, count: int, total: int) -> Any:
    """The config of the first `count` layers of `total`."""
    fields = config.to_dict()
    text = config.get_text_config(decoder=True)
    own = next((fields[name] for name in config.sub_configs if getattr(config, name, None) is text), fields)
    for name, value in own.items():
        if isinstance(value, list | tuple) and len(value) == total:
            own[name] = value[:count]
        elif isinstance(value, list | tuple) and re.search("layer", name):  # the numbers of some layers
            own[name] = [number for number in value if not isinstance(number, int) or number < count]
        elif name == "per_layer_config" and value:
            own[name] = {number: changes for number, changes in value.items() if int(number) < count}
        elif name.endswith("shared_layers") and value:  # counted from the end
            own[name] = max(value - (total - count), 0)
        elif value == total and re.search("layers?$|blocks$", name):
            own[name] = count
    return read_config(fields)


def _shrunken(fields: Fields, outer: Fields) -> Fields:
    known = outer | fields
    small = {name: _value(str(name), value, known) for name, value in fields.items()}
    small.pop("quantization_config", None)
    for name in ("head_dim", "global_head_dim"):
        usual = (outer if name == "head_dim" else fields).get("head_dim") or math.inf
        if (fields.get(name) or 0) > usual and not known.get("qk_nope_head_dim"):
            small[name] = 2 * _HEAD_DIM  # some layers have wider heads than the rest
    if factor := small.get("partial_rotary_factor"):
        small["partial_rotary_factor"] = 2 * _frequencies(factor) / _HEAD_DIM
    count = 4 if known.get("qk_rope_head_dim") else _frequencies(known.get("partial_rotary_factor") or 1)
    for name in ("short_factor", "long_factor"):
        if factors := fields.get(name):
            small[name] = [factors[index * len(factors) // count] for index in range(count)]
    if fields.get("mrope_section"):
        small["mrope_section"] = [count - 2 * (count // 3), count // 3, count // 3]
    return small


def _frequencies(rotary_share: float) -> int:
    return max(1, round(rotary_share * _HEAD_DIM / 2))


def _value(name: str, value: Any, known: Fields) -> Any:
    if isinstance(value, dict):
        if re.search("vision|audio", name):
            value = value | {depth: 1 for depth in ("num_hidden_layers", "depth") if depth in value}
        return value if "label" in name else _shrunken(value, known)
    if isinstance(value, list | tuple) and re.search("token_id|size$|heads|window|topk|budget", name):
        return [_value(name.removesuffix("_per_layer"), each, known) for each in value]
    if type(value) in (int, float) and re.search("soft_?cap|swiglu_limit|clip", name):
        return min(value, 1.0)  # so that small numbers reach it
    if type(value) is float and re.search("norm_eps", name):
        return min(1e4 * value, 0.05)  # with a small one, the norm of an output near 0 magnifies rounding
    return _size(name, value, known) if type(value) is int else value


def _size(name: str, value: int, known: Fields) -> int:
    if re.search("token_(id|index)$", name):
        return value if value < ORDINARY_TOKENS.start else ORDINARY_TOKENS.stop + value % 8
    if value <= 0 or "theta" in name:
        return value
    for pattern, fixed in _FIXED:
        if re.search(pattern, name):
            return fixed
    for pattern, limit in _LIMITS:
        if re.search(pattern, name):
            return min(value, limit or value)
    if re.search(_HEAD_DIMS, name):
        return _head_dim(name, value, known)
    if re.search("heads?$", name):
        return _heads(name, value, known)
    if re.fullmatch("hidden_size|n_embd|d_model|emb_dim", name):
        return _HIDDEN
    if re.search("dim|size|width", name) and value == _first(known, "hidden_size", "n_embd", "d_model"):
        return _HIDDEN
    return value if value <= _LARGEST_KEPT else 8


def _head_dim(name: str, value: int, known: Fields) -> int:
    if rotated := known.get("qk_rope_head_dim"):  # latent attention: a key is a plain part and a rotated one
        if name == "head_dim" and value == rotated:
            return 8
        plain = known.get("qk_nope_head_dim")
        if "nope" not in name and (value == rotated + (plain or 0) or (name == "head_dim" and plain and value > plain)):
            return _HEAD_DIM + 8
    if name == "v_head_dim" and not rotated and value < (known.get("head_dim") or 0):
        return _HEAD_DIM // 2
    return _HEAD_DIM


def _heads(name: str, value: int, known: Fields) -> int:
    if re.search(_KV_HEADS, name):
        return _HEADS if value == _first(known, "num_attention_heads", "n_head", "n_heads") else min(value, 2)
    if name.startswith("mamba") or ("expand" in known and "num_attention_heads" not in known):
        return _HEADS * (_first(known, "mamba_expand", "expand") or 2)  # its heads fill a multiple of the width
    if "value_heads" in name and value > known.get(name.replace("value", "key"), value):
        return 2 * _HEADS
    return _HEADS if value > 1 else value


def _first(known: Fields, *names: str) -> Any:
    return next((known[name] for name in names if known.get(name)), None)
