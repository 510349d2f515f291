"""RMSNorm and a gated activation. Each keeps at most its inputs, and is one kernel each way on a GPU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from suite.device.compiled import compiled


def rms_norm(x: Tensor, weight: Tensor, eps: float, zero_centred: bool = False) -> Tensor:
    """Over the last of `x`'s three dimensions. A `zero_centred` weight stands for one more than it is."""
    return _Norm.apply(x, weight, eps, zero_centred)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, zero_centred: bool) -> Tensor:
        out, scale = normalize(x, weight, eps, zero_centred)
        ctx.save_for_backward(x, weight, scale)
        ctx.zero_centred = zero_centred
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scale = ctx.saved_tensors
        return *normalize_backward(gradient, x, weight, scale, ctx.zero_centred), None, None


@compiled
def normalize(x: Tensor, weight: Tensor, eps: float, zero_centred: bool = False) -> tuple[Tensor, Tensor]:
    gain = weight.float() + 1 if zero_centred else weight
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    scale = (length.square() / x.size(-1) + eps).rsqrt()
    return (x * scale).mul_(gain).to(x.dtype), scale


@compiled
def normalize_backward(
    gradient: Tensor, x: Tensor, weight: Tensor, scale: Tensor, zero_centred: bool = False
) -> tuple[Tensor, Tensor]:
    gain = weight.float() + 1 if zero_centred else weight
    unit = x * scale
    product = gradient * unit
    weight_gradient = product.sum((0, 1)).to(weight.dtype)
    along = product.mul_(gain).mean(-1, keepdim=True)
    return unit.mul_(-along).addcmul_(gradient, gain).mul_(scale).to(x.dtype), weight_gradient


def gated(gate: Tensor, up: Tensor, gelu: bool = False) -> Tensor:
    """`up` times the SiLU of `gate`, or times its GELU in the tanh form."""
    width = gate.size(-1)
    return _Gated.apply(gate.reshape(-1, width), up.reshape(-1, width), gelu).view(gate.shape)


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, gelu: bool) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.gelu = gelu
        return _gated(gate, up, gelu)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        return *_gated_backward(gradient, gate, up, ctx.gelu), None


@compiled
def _gated(gate: Tensor, up: Tensor, gelu: bool) -> Tensor:
    return (F.gelu(gate, approximate="tanh") if gelu else F.silu(gate)).mul_(up)


@compiled
def _gated_backward(gradient: Tensor, gate: Tensor, up: Tensor, gelu: bool) -> tuple[Tensor, Tensor]:
    if gelu:
        of_gate = torch.ops.aten.gelu_backward(gradient, gate, approximate="tanh")
    else:
        of_gate = torch.ops.aten.silu_backward(gradient, gate)
    return of_gate.mul_(up), _gated.plain(gate, gradient, gelu)
