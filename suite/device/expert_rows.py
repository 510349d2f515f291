"""Tokens as rows that are sorted by expert: the way there and back without atomics, and the experts' products."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from suite.device import kernels
from suite.device.device import has_fast_kernels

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


@dataclass(frozen=True)
class Routes:
    """Each token has one row for each of its experts, and the rows are sorted by expert.

    The usual way to add a token's rows is by atomics, which on CUDA round after each 16-bit term, in no fixed order.
    """

    token_of_row: Tensor  # [rows]
    rows_of_token: Tensor  # [tokens, top_k]

    def to_rows(self, tokens: Tensor) -> Tensor:
        return apply_linear_map(tokens, self._copy, self._sum)

    def to_tokens(self, rows: Tensor) -> Tensor:
        return apply_linear_map(rows, self._sum, self._copy)

    def _copy(self, tokens: Tensor) -> Tensor:
        return tokens.index_select(0, self.token_of_row)

    def _sum(self, rows: Tensor) -> Tensor:
        """One kernel, which adds in float32 and in order."""
        return F.embedding_bag(self.rows_of_token, rows.detach(), mode="sum")


class ExpertRows:
    """Which rows are whose. The grouped kernel reads that on the device, so the host does not wait for it."""

    def __init__(self, experts: Tensor, count: int, counts: list[int] | None = None) -> None:
        """`experts` is each row's, ascending, out of `count`. Give their `counts` if the host has them already."""
        self.experts = experts
        self.numbers = torch.arange(count, device=experts.device)
        self._ends = torch.searchsorted(experts, self.numbers, right=True, out_int32=True)
        self._counts = counts

    @functools.cached_property
    def sizes(self) -> Tensor:
        return self._ends.diff(prepend=self._ends.new_zeros(1))

    def linear(self, x: Tensor, weights: Tensor) -> Tensor:
        """Each row by its expert's matrix, of [experts, outputs, inputs]. An unused expert gets a zero gradient."""
        aligned = not any(size % 8 for size in weights.shape[1:])  # the kernel needs rows of 16-byte multiples
        if not (has_fast_kernels(x) and len(x) and aligned):
            return kernels.plain_linear(x, weights, self._host_counts())
        transposed = weights.mT
        if transposed.requires_grad:
            # On a B200 the kernel leaves an unused expert's gradient unwritten: pytorch issue 172439.
            unused = (self.sizes == 0)[:, None, None]
            transposed.register_hook(lambda gradient: gradient.masked_fill_(unused, 0))
        return F.grouped_mm(x.contiguous(), transposed, offs=self._ends)

    def _host_counts(self) -> list[int]:
        if self._counts is None:
            if self.experts.is_meta:  # no values: an even spread has the same cost
                ends = np.linspace(0, len(self.experts), len(self.numbers) + 1, dtype=int)
                self._counts = np.diff(ends).tolist()
            else:
                self._counts = self.sizes.tolist()
        return self._counts
