"""LoRA's two products, with no pass over a wide tensor just to add. Each sum is made inside a matrix product."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def narrow(x: Tensor, down: Tensor) -> tuple[Tensor, Tensor]:
    """`x` again, and its product with `down`. Use the first result once: backward adds to its gradient in place."""
    return _Narrow.apply(x, down)


def adapted_linear(x: Tensor, weight: Tensor, inner: Tensor, up: Tensor) -> Tensor:
    """The product of `x` with a frozen `weight`, plus that of `inner` with `up`."""
    return _AdaptedLinear.apply(x, weight, inner, up)


class _Narrow(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, down: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, down)
        return x, F.linear(x, down)

    @staticmethod
    def backward(ctx: Any, of_x: Tensor, of_inner: Tensor) -> tuple[Tensor, Tensor]:
        x, down = ctx.saved_tensors
        return _rows(of_x).addmm_(_rows(of_inner), down).view(x.shape), _rows(of_inner).T @ _rows(x)


class _AdaptedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, inner: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(weight, inner, up)
        out = F.linear(inner, up)
        # The large product adds. Its arithmetic hides the reading of `out`, which the thin one's would not.
        _rows(out).addmm_(_rows(x), weight.T)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor, Tensor]:
        weight, inner, up = ctx.saved_tensors
        return gradient @ weight, None, gradient @ up, _rows(gradient).T @ _rows(inner)


def _rows(x: Tensor) -> Tensor:
    return x.flatten(0, -2)
