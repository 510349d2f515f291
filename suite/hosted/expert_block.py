"""The experts function that transformers' layers call, for every layout that its flags on the module describe."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from suite.device.expert_rows import ExpertRows, Routes
from suite.hosted.expert_exchange import Exchange

NAME = "hetsuite"


def is_experts(module: nn.Module) -> bool:
    return "is_transposed" in vars(module)


def _experts(module: Any, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """For tokens `x`, the weighted sum over their `chosen` experts. Both `chosen` and `weights` are [tokens, top_k]."""
    if routing := module.binding.context.routing:
        routing.note(module.layer_number, chosen)
    experts, order = chosen.flatten().sort(stable=True)
    routes = Routes(order // chosen.size(1), order.argsort().view(chosen.shape))
    weights = weights.reshape(-1, 1).float().index_select(0, order).to(x.dtype)
    own = len(module.down_proj)
    group = getattr(module, "expert_group", None)
    if group is None:
        return routes.to_tokens(_run(module, ExpertRows(experts, own), routes.to_rows(x), weights))
    exchange = Exchange(experts, own, group)
    out = _run(module, exchange.rows, exchange.send(routes.to_rows(x)), exchange.send(weights))
    return routes.to_tokens(exchange.send_back(out))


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
