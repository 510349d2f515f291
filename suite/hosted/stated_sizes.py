"""The sizes that a text config states for the whole model. Some layers may differ, and some models lack a size."""

import copy
from typing import Any, NamedTuple


class Heads(NamedTuple):
    queries: int
    keys: int
    dim: int


def stated_size(text: Any, *names: str) -> int:
    """The first of these fields that is set, or else 0. Of a list with one for each layer, the largest."""
    text = copy.copy(text)
    vars(text)["allow_global_per_layer_attribute_access"] = True
    size = next(filter(None, (getattr(text, name, None) for name in names)), 0)
    return max(size) if isinstance(size, list | tuple) else size


def stated_heads(text: Any) -> Heads:
    queries = stated_size(text, "num_attention_heads") or 1
    keys = stated_size(text, "num_key_value_heads") or queries
    return Heads(queries, keys, stated_size(text, "head_dim") or text.hidden_size // queries)
