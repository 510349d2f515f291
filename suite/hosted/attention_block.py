"""The attention function that transformers' layers call."""

from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from suite.hosted.context import AttentionSpec, Latent, UnsupportedBlock
from suite.hosted.mask_rule import MaskRule, ignore_positions_in_masks

NAME = "hetsuite"
# What models pass on to their attention function without changing its result. Nothing in the suite has dropout.
_IGNORED_KEYWORDS = {
    "dropout",
    "position_ids",
    "use_cache",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "return_dict",
    "logits_to_keep",
}


def host(layer: nn.Module) -> None:
    for module in layer.modules():
        if hasattr(module, "expand_kv"):
            _note_latent(module)


def _note_latent(module: Any) -> None:
    """Latent attention reaches the attention function expanded, so note what it was expanded from."""
    expand = module.expand_kv

    def expand_kv(values: Tensor, rotated: Tensor) -> tuple[Tensor, Tensor]:
        k, v = expand(values, rotated)
        widths = k.size(-1) - rotated.size(-1), v.size(-1)
        values, rotated = (x.reshape(k.size(2), 1, -1) for x in (values, rotated))
        module.latent = Latent(values, rotated, module.kv_b_proj, widths)
        return k, v

    module.expand_kv = expand_kv


def _attention(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: MaskRule | Tensor | None = None,
    *,
    scaling: float | None = None,
    sliding_window: int | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    """From [1, heads, tokens, dim] to [1, tokens, heads, dim]."""
    if unknown := [name for name, value in keywords.items() if value is not None and name not in _IGNORED_KEYWORDS]:
        raise UnsupportedBlock(f"its attention takes `{unknown[0]}`, which the packed kernels do not")
    if not hasattr(module, "binding") or len(q) != 1 or q.size(2) != k.size(2):
        raise UnsupportedBlock("it has attention that is not between the tokens of a layer")
    if isinstance(attention_mask, MaskRule):  # transformers' eager code reads the mask alone
        sliding_window = attention_mask.window()
    elif attention_mask is not None:
        raise UnsupportedBlock("its attention makes a mask of its own")
    elif not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        raise UnsupportedBlock("its attention is not causal")
    spec = AttentionSpec(
        layer=module.layer_number,
        scale=q.size(-1) ** -0.5 if scaling is None else scaling,
        window=sliding_window,
        softcap=softcap,
        sinks=s_aux,
        latent=vars(module).pop("latent", None),
    )
    q, k, v = (x.squeeze(0).transpose(0, 1) for x in (q, k, v))  # indexing would copy in backward
    return module.binding.context.attend(spec, q, k, v)[None], None


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, lambda mask_function, **_: MaskRule(mask_function))
ignore_positions_in_masks(NAME)
