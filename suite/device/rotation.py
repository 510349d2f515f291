"""RoPE on transformers' tables of cosines and sines. It keeps no activations, and is one kernel each way on a GPU."""

from typing import Any

import torch
from torch import Tensor

from suite.device.compiled import compiled


def rotate(x: Tensor, cos: Tensor, sin: Tensor, half: int) -> Tensor:
    """Of [tokens, heads, dim], turn each head's first `half` elements against its next `half`. The rest stay.

    The tables are [tokens, 1, width]. They begin with the first half's values, and end with the second half's.
    """
    return _Rotation.apply(x, cos, sin, half)


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, half: int) -> Tensor:
        ctx.tables = tables = cos[..., :half], cos[..., -half:], sin[..., :half], sin[..., -half:]
        return _turned(x, *tables, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        first_cos, second_cos, first_sin, second_sin = ctx.tables
        return _turned(gradient, first_cos, second_cos, second_sin, first_sin, -1), None, None, None


@compiled
def _turned(
    x: Tensor, first_cos: Tensor, second_cos: Tensor, first_sin: Tensor, second_sin: Tensor, direction: int
) -> Tensor:
    half = first_cos.size(-1)
    first, second = x[..., :half], x[..., half : 2 * half]
    parts = [
        torch.addcmul(first * first_cos, second, first_sin, value=-direction),
        torch.addcmul(second * second_cos, first, second_sin, value=direction),
    ]
    if x.size(-1) > 2 * half:
        parts.append(x[..., 2 * half :])
    return torch.cat(parts, dim=-1).to(x.dtype)
