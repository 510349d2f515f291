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
    gate, up = _clamped(*_apart(gate_up), limit)
    return (alpha * gate).sigmoid_().mul_(gate).mul_(up).mul_(weights)


@compiled
def _clamped_swiglu_backward(
    gradient: Tensor, gate_up: Tensor, weights: Tensor, limit: float, alpha: float
) -> tuple[Tensor, Tensor]:
    raw_gate, raw_up = _apart(gate_up)
    gate, up = _clamped(raw_gate, raw_up, limit)
    of_gate = torch.ops.aten.silu_backward(gradient, alpha * gate).mul_(up)
    of_up = (alpha * gate).sigmoid_().mul_(gate).mul_(gradient)
    of_weights = (of_up * up).sum(-1, keepdim=True)
    of_gate.mul_(weights).masked_fill_(raw_gate > limit, 0)
    of_up.mul_(weights).masked_fill_(raw_up.abs() > limit, 0)
    return _alternating(of_gate, of_up), of_weights


def _clamped(gate: Tensor, up: Tensor, limit: float) -> tuple[Tensor, Tensor]:
    return gate.clamp(max=limit), up.clamp(-limit, limit).add_(1)


def _apart(alternating: Tensor) -> tuple[Tensor, Tensor]:
    """The even columns and the odd. A compiled kernel reads a pair as one 32-bit word, so its loads are vectors."""
    if not _in_words(alternating):
        return alternating[:, ::2], alternating[:, 1::2]
    words = alternating.view(torch.int32)
    low, high = words << 16, words & ~0xFFFF  # a bfloat16 is the upper half of a float32
    return low.view(torch.float32).bfloat16(), high.view(torch.float32).bfloat16()


def _alternating(even: Tensor, odd: Tensor) -> Tensor:
    if not _in_words(even):
        return torch.stack([even, odd], dim=-1).flatten(1)
    low, high = (x.view(torch.int16).int() for x in (even, odd))
    return (low & 0xFFFF | high << 16).view(torch.bfloat16)


def _in_words(x: Tensor) -> bool:
    return torch.compiler.is_compiling() and x.dtype == torch.bfloat16
