"""A layer's norm, activation and rotation. Each keeps at most its input, and is one kernel each way on a GPU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from suite.device import norm_and_gate
from suite.device.compiled import compiled
from suite.device.kernels import Rotary, rotated, swiglu


class RMSNorm(nn.Module):
    """Its weight is marked, so that Megatron sums the gradient over the ranks that share a sequence."""

    def __init__(self, config: Any, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(hidden_size, dtype=config.params_dtype))
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def forward(self, x: Tensor, rotary: Rotary | None = None) -> Tensor:
        """Given `rotary`, `x` is [tokens, heads, dim], and the result is rotated too."""
        if rotary is None:
            return norm_and_gate.rms_norm(x, self.weight, self.eps)
        return _NormAndRotation.apply(x, self.weight, self.eps, rotary)


class SwiGLU(nn.Module):
    def __init__(self, **_: Any) -> None:
        super().__init__()

    def forward(self, gate_and_up: Tensor) -> Tensor:
        return _Gate.apply(gate_and_up)


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_and_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_and_up)
        return swiglu(gate_and_up)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _gate_backward(gradient, *ctx.saved_tensors)


@compiled
def _gate_backward(gradient: Tensor, gate_and_up: Tensor) -> Tensor:
    gate, up = gate_and_up.chunk(2, dim=-1)
    return torch.cat([torch.ops.aten.silu_backward(gradient, gate).mul_(up), F.silu(gate).mul_(gradient)], dim=-1)


def rotate(x: Tensor, rotary: Rotary) -> Tensor:
    return _Rotation.apply(x, rotary)


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rotary: Rotary) -> Tensor:
        ctx.rotary = rotary
        return rotated(x, rotary.cos, rotary.sin, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return rotated(gradient, ctx.rotary.cos, ctx.rotary.sin, -1), None


class _NormAndRotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, rotary: Rotary) -> Tensor:
        out, scale = _normalize_and_rotate(x, weight, eps, rotary.cos, rotary.sin)
        ctx.save_for_backward(x, weight, scale)
        ctx.rotary = rotary
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        of_normalized = rotated(gradient, ctx.rotary.cos, ctx.rotary.sin, -1)  # Inductor would not fuse these two
        x, weight, scale = ctx.saved_tensors
        return *norm_and_gate.normalize_backward(of_normalized, x, weight, scale, False), None, None


@compiled
def _normalize_and_rotate(x: Tensor, weight: Tensor, eps: float, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    normalized, scale = norm_and_gate.normalize.plain(x, weight, eps)
    return rotated.plain(normalized, cos, sin, 1), scale
