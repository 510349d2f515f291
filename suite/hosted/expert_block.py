"""The experts function that transformers' layers call, on the grouped matrix product."""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from suite.device import kernels

NAME = "hetsuite"


def run_experts(module: Any, x: Tensor, experts: Tensor) -> Tensor:
    """Each token through its one expert, in the weights' layout that transformers' flags on the module describe."""
    experts, order = experts.sort(stable=True)
    counts = torch.bincount(experts, minlength=len(module.down_proj)).tolist()

    def linear(x: Tensor, name: str) -> Tensor:
        weight = getattr(module, name)
        out = kernels.expert_linear(x, weight.mT if module.is_transposed else weight, counts)
        return out + kernels.copy_rows(getattr(module, f"{name}_bias"), experts) if module.has_bias else out

    x = x[order]
    inner = module._apply_gate(linear(x, "gate_up_proj")) if module.has_gate else module.act_fn(linear(x, "up_proj"))
    return linear(inner, "down_proj")[order.argsort()]


def _experts(module: Any, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    out = run_experts(module, x.repeat_interleave(chosen.size(1), 0), chosen.flatten())
    return (out.unflatten(0, chosen.shape) * weights[..., None]).sum(1).to(x.dtype)


ALL_EXPERTS_FUNCTIONS.register(NAME, _experts)
