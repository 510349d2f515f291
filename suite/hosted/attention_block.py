"""The attention function that transformers' layers call."""

from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from suite.hosted.context import AttentionSpec, Latent

NAME = "hetsuite"


def host(layer: nn.Module) -> None:
    for module in layer.modules():
        if hasattr(module, "expand_kv"):
            _note_latent(module)


def _note_latent(module: Any) -> None:
    """Latent attention reaches the attention function expanded, so note what it was expanded from."""
    expand = module.expand_kv

    def expand_kv(values: Tensor, rotated: Tensor) -> tuple[Tensor, Tensor]:
        k, v = expand(values, rotated)
        weight = module.kv_b_proj.weight.unflatten(0, (k.size(1), -1))
        key_weight, value_weight = weight.split([k.size(-1) - rotated.size(-1), v.size(-1)], dim=1)
        values, rotated = (x.reshape(k.size(2), 1, -1) for x in (values, rotated))
        module.latent = Latent(values, rotated, key_weight, value_weight)
        return k, v

    module.expand_kv = expand_kv


def _attention(module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **keywords: Any) -> tuple[Tensor, None]:
    """From [1, heads, tokens, dim] to [1, tokens, heads, dim]."""
    spec = AttentionSpec(
        layer=module.layer_number,
        scale=keywords.get("scaling") or q.size(-1) ** -0.5,
        window=keywords.get("sliding_window"),
        softcap=keywords.get("softcap"),
        sinks=keywords.get("s_aux"),
        latent=vars(module).pop("latent", None),
    )
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    return module.binding.context.attend(spec, q, k, v)[None], None


AttentionInterface.register(NAME, _attention)
