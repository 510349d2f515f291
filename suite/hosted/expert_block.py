"""The experts function that transformers' layers call, for every layout that its flags on the module describe."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from suite.device.dispatch import dispatch_for
from suite.device.expert_rows import ExpertRows

NAME = "hetsuite"


def is_experts(module: nn.Module) -> bool:
    return "is_transposed" in vars(module)


def _experts(module: Any, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """For tokens `x`, the weighted sum over their `chosen` experts. Both `chosen` and `weights` are [tokens, top_k]."""
    if routing := module.binding.context.routing:
        routing.note(module.layer_number, chosen)
    dispatch = dispatch_for(chosen, len(module.down_proj), getattr(module, "expert_group", None))
    return dispatch.combine(_run(module, dispatch.rows, *dispatch.send(x, weights)))


def _run(module: Any, rows: ExpertRows, x: Tensor, weights: Tensor) -> Tensor:
    """Each row through its expert. Its weight goes in before the last product, so backward need not keep the result."""
    has_norm = getattr(module, "has_post_expert_norm", False)  # transformers 5.19 lacks the flag
    if (lean_gate := vars(module).get("lean_gate")) and not has_norm:
        weighted = lean_gate(_project(module, "gate_up_proj", rows, x), weights)
        return _project(module, "down_proj", rows, weighted, weights)
    if module.has_gate:
        inner = module._apply_gate(_project(module, "gate_up_proj", rows, x))
    else:
        inner = module.act_fn(_project(module, "up_proj", rows, x))
    if has_norm:
        return module._apply_post_expert_norm(_project(module, "down_proj", rows, inner), rows.experts) * weights
    return _project(module, "down_proj", rows, inner * weights, weights)


def _project(module: Any, name: str, rows: ExpertRows, x: Tensor, weights: Tensor | None = None) -> Tensor:
    """`weights` are those that `x` has been multiplied by, and the biases have not."""
    matrices = getattr(module, name)
    out = rows.linear(x, matrices.mT if module.is_transposed else matrices)
    if adapter := getattr(module, f"{name}_lora", None):
        out = adapter.add_to(out, x, rows.linear)
    if not module.has_bias:
        return out
    # A product picks each row's bias, since the gradient of a lookup would be summed by atomics.
    picks = (rows.experts[:, None] == rows.numbers).to(x.dtype)
    if weights is not None:
        picks = picks * weights
    return torch.addmm(out, picks, getattr(module, f"{name}_bias"))


ALL_EXPERTS_FUNCTIONS.register(NAME, _experts)
