"""The weights that stay float32 in a 16-bit model. Rounding a router's would change which experts it chooses."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from suite.hosted.stored_names import StoredWeight

_ROUTER_BIAS = "e_score_correction_bias"


def keep_in_float32(model: Any) -> None:
    """Widen what transformers' loader would, in a meta model. The table and the head are the caller's."""
    patterns = [pattern.replace("*", ".*") for pattern in model._keep_in_fp32_modules_strict or ()]
    kept = re.compile("|".join([*patterns, _ROUTER_BIAS]))
    outer = model.get_input_embeddings(), model.get_output_embeddings()
    for path, module in model.named_modules():
        own = dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))
        names = {name for name in own if kept.search(f"{path}.{name}") and module not in outer}
        if _ROUTER_BIAS in patterns and own.keys() >= {_ROUTER_BIAS, "weight"}:  # 5.19 lists only such a router's bias
            names.add("weight")
            module.forward = functools.partial(_with_wide_products, module.forward)
        if names and type(module).__name__.endswith("Norm"):  # in 5.19 some would hand float32 to a 16-bit product
            module.register_forward_hook(lambda _, given, out: out.to(given[0].dtype))
        for name in names:
            if own[name].is_floating_point():
                setattr(module, name, _widened(own[name]))


def own_dtypes(model: Any, stored: dict[str, list[StoredWeight]]) -> dict[str, str]:
    """Of a bfloat16 model: the dtype of each stored weight that has another, and so keeps it in any run."""
    return {
        weight.name: str(tensor.dtype).removeprefix("torch.")
        for name, tensor in model.state_dict().items()
        if tensor.dtype != torch.bfloat16
        for weight in stored[name]
    }


def _with_wide_products(forward: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    """The router's input keeps its dtype, since some routers give their results in that."""
    with _WideProducts():
        return forward(*args, **keywords)


class _WideProducts(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.linear:
            args = (args[0].to(args[1].dtype), *args[1:])
        return function(*args, **kwargs or {})


def _widened(tensor: Tensor) -> Tensor:
    wide = tensor.detach().float()
    return nn.Parameter(wide, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else wide
