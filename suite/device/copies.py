"""Copying rows by an index and adding the copies up again. Each is the other's gradient, and neither uses atomics."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

LinearMap = Callable[[Tensor], Tensor]


def apply_linear_map(x: Tensor, function: LinearMap, transpose: LinearMap) -> Tensor:
    """`function(x)`, whose gradient is `transpose` of the incoming one. Backward keeps nothing of `x`."""
    return _LinearMap.apply(x, function, transpose)


class _LinearMap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, function: LinearMap, transpose: LinearMap) -> Tensor:
        ctx.transpose = transpose
        return function(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transpose(gradient), None, None


class Copies:
    """The usual way to add up copies is by atomics, which on CUDA round after each 16-bit term, in no fixed order."""

    def __init__(self, index: Tensor, originals: int) -> None:
        """`index` has each copy's row, out of `originals`. A row may have any number of copies."""
        self.index = index
        self._originals = originals

    def make(self, originals: Tensor) -> Tensor:
        return apply_linear_map(originals, self._copy, self._sum)

    def add_up(self, copies: Tensor) -> Tensor:
        return apply_linear_map(copies, self._sum, self._copy)

    def _copy(self, originals: Tensor) -> Tensor:
        return originals.index_select(0, self.index)

    def _sum(self, copies: Tensor) -> Tensor:
        """One kernel, which adds in float32 and in order."""
        shape = self._originals, *copies.shape[1:]
        if not len(copies):
            return copies.new_zeros(shape)
        order, starts = self._by_original
        return F.embedding_bag(order, copies.detach().flatten(1), starts, mode="sum").view(shape)

    @functools.cached_property
    def _by_original(self) -> tuple[Tensor, Tensor]:
        """The copies in the order of their originals, and where each original's begin."""
        ascending, order = self.index.sort(stable=True)
        rows = torch.arange(self._originals, device=order.device, dtype=ascending.dtype)
        return order, torch.searchsorted(ascending, rows)
