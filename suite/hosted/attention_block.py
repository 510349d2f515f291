"""The attention function that transformers' layers call."""

from typing import Any

from torch import Tensor
from transformers import AttentionInterface

from suite.hosted.context import AttentionSpec

NAME = "hetsuite"


def _attention(module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **keywords: Any) -> tuple[Tensor, None]:
    """From [1, heads, tokens, dim] to [1, tokens, heads, dim]."""
    spec = AttentionSpec(
        layer=module.layer_number,
        scale=keywords.get("scaling") or q.size(-1) ** -0.5,
        window=keywords.get("sliding_window"),
        softcap=keywords.get("softcap"),
        sinks=keywords.get("s_aux"),
    )
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    return module.binding.context.attend(spec, q, k, v)[None], None


AttentionInterface.register(NAME, _attention)
