"""Differentiable collectives, along the first dimension."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class Ranks:
    """The ranks of one process group, as one of them sees them."""

    def __init__(self, group: Any) -> None:
        self.group = group
        self.rank: int = group.rank()
        self.size: int = group.size()

    def own(self, total: int) -> range:
        """This rank's equal part of `range(total)`."""
        return range(total // self.size * self.rank, total // self.size * (self.rank + 1))

    def gather(self, x: Tensor) -> Tensor:
        """For work that differs by rank, so backward sums the gradients."""
        return _LinearMap.apply(x, self._gather, self._scatter_sum)

    def scatter_sum(self, x: Tensor) -> Tensor:
        return _LinearMap.apply(x, self._scatter_sum, self._gather)

    def fan_out(self, x: Tensor) -> Tensor:
        """From work that all ranks repeat, to work that differs by rank."""
        return _LinearMap.apply(x, Tensor.detach, self._sum)

    def fan_in(self, x: Tensor) -> Tensor:
        """The sum, for work that all ranks repeat."""
        return _LinearMap.apply(x, self._sum, Tensor.detach)

    def exchange(self, x: Tensor) -> Tensor:
        """Rank r gets the r-th part of every rank's tensor."""
        return _LinearMap.apply(x, self._exchange, self._exchange)

    def gather_into(self, whole: Tensor, x: Tensor) -> None:
        dist.all_gather_into_tensor(whole, x.contiguous(), group=self.group)

    def _gather(self, x: Tensor) -> Tensor:
        whole = x.new_empty(len(x) * self.size, *x.shape[1:])
        self.gather_into(whole, x)
        return whole

    def _scatter_sum(self, x: Tensor) -> Tensor:
        own = x.new_empty(len(x) // self.size, *x.shape[1:])
        dist.reduce_scatter_tensor(own, x.contiguous(), group=self.group)
        return own

    def _sum(self, x: Tensor) -> Tensor:
        total = x.clone(memory_format=torch.contiguous_format)  # a gradient may be strided, or shared with a residual
        dist.all_reduce(total, group=self.group)
        return total

    def _exchange(self, x: Tensor) -> Tensor:
        received = x.new_empty(x.shape)
        dist.all_to_all_single(received, x.contiguous(), group=self.group)
        return received


class _LinearMap(torch.autograd.Function):
    """A linear function, given with its transpose."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, function: Callable[..., Tensor], transpose: Callable[..., Tensor]) -> Tensor:
        ctx.transpose = transpose
        return function(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transpose(gradient), None, None
