"""Experts' gated activations, times each row's weight. Each keeps only its inputs, and is compiled on a GPU.

`gate_up` is [rows, 2 x width], and `weights` is [rows, 1].
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from suite.device.compiled import compiled


def weighted_swiglu(gate_up: Tensor, weights: Tensor) -> Tensor:
    """The gates are the first half of each row."""
    return _Gate.apply(_weighted_swiglu, _weighted_swiglu_backward, gate_up, weights)


def clamped_swiglu(gate_up: Tensor, weights: Tensor, limit: float, alpha: float) -> Tensor:
    """gpt-oss's: gate x sigmoid(alpha x gate) x (up + 1), on clamped values. Gates and ups alternate."""
    return _Gate.apply(_clamped_swiglu, _clamped_swiglu_backward, gate_up, weights, limit, alpha)


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, forward: Callable[..., Tensor], backward: Any, gate_up: Tensor, weights: Tensor, *constants: float
    ) -> Tensor:
        ctx.save_for_backward(gate_up, weights)
        ctx.kernel, ctx.constants = backward, constants
        return forward(gate_up, weights, *constants)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.kernel(gradient, *ctx.saved_tensors, *ctx.constants), *[None] * len(ctx.constants)


@compiled
def _weighted_swiglu(gate_up: Tensor, weights: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate).mul_(up).mul_(weights)


@compiled
def _weighted_swiglu_backward(gradient: Tensor, gate_up: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    gate, up = gate_up.chunk(2, dim=-1)
    of_gate = torch.ops.aten.silu_backward(gradient, gate).mul_(up)
    of_up = F.silu(gate).mul_(gradient)
    of_weights = (of_up * up).sum(-1, keepdim=True)
    return torch.cat([of_gate.mul_(weights), of_up.mul_(weights)], dim=-1), of_weights


@compiled
def weighted_swiglu_again(gradient: Tensor, gate_up: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For a backward pass that has not kept the result: the two gradients, and that result."""
    return *_weighted_swiglu_backward.plain(gradient, gate_up, weights), _weighted_swiglu.plain(gate_up, weights)


@compiled
def _clamped_swiglu(gate_up: Tensor, weights: Tensor, limit: float, alpha: float) -> Tensor:
    gate, up = _clamped(gate_up, limit)
    return (alpha * gate).sigmoid_().mul_(gate).mul_(up).mul_(weights)


@compiled
def _clamped_swiglu_backward(
    gradient: Tensor, gate_up: Tensor, weights: Tensor, limit: float, alpha: float
) -> tuple[Tensor, Tensor]:
    gate, up = _clamped(gate_up, limit)
    of_gate = torch.ops.aten.silu_backward(gradient, alpha * gate).mul_(up)
    of_up = (alpha * gate).sigmoid_().mul_(gate).mul_(gradient)
    of_weights = (of_up * up).sum(-1, keepdim=True)
    of_gate.mul_(weights).masked_fill_(gate_up[:, ::2] > limit, 0)
    of_up.mul_(weights).masked_fill_(gate_up[:, 1::2].abs() > limit, 0)
    return torch.stack([of_gate, of_up], dim=-1).flatten(1), of_weights


def _clamped(gate_up: Tensor, limit: float) -> tuple[Tensor, Tensor]:
    return gate_up[:, ::2].clamp(max=limit), gate_up[:, 1::2].clamp(-limit, limit).add_(1)
