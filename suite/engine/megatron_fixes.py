"""Replacements for three functions of megatron-core, on every device."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import mappings
from megatron.core.transformer.moe import moe_utils, token_dispatcher
from torch import Tensor

_megatron_reduce = mappings._reduce


def install() -> None:
    mappings._reduce = _reduce
    token_dispatcher.permute = _permute
    token_dispatcher.unpermute = _unpermute


def _reduce(x: Tensor, group: Any) -> Tensor:
    """Given a tensor that is not contiguous, 0.16 sums a copy over the ranks and returns the original."""
    return _megatron_reduce(x.contiguous(), group)


@dataclass(frozen=True)
class _Routes:
    """Each token has one row for each of its experts, and the rows are sorted by expert.

    Megatron adds a token's rows with atomics, which on CUDA round after each 16-bit term and have no fixed order.
    """

    token_of_row: Tensor  # [rows]
    rows_of_token: Tensor  # [tokens, top_k]

    def copy(self, tokens: Tensor) -> Tensor:
        return tokens.index_select(0, self.token_of_row)

    def sum(self, rows: Tensor) -> Tensor:
        """One kernel, which adds in float32 and in order."""
        return F.embedding_bag(self.rows_of_token, rows.detach(), mode="sum")


class _LinearMap(torch.autograd.Function):
    """A linear function, given with its transpose."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, function: Any, transpose: Any) -> Tensor:
        ctx.transpose = transpose
        return function(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transpose(gradient), None, None


def _permute(tokens: Tensor, routing_map: Tensor, **options: Any) -> tuple[Any, ...]:
    """Megatron's still finds the order, on tokens of no width. The dispatcher hands `routes` on to `_unpermute`."""
    _, weights, token_of_row, *rest = moe_utils.permute(tokens.detach()[:, :0], routing_map, **options)
    routes = _Routes(token_of_row, token_of_row.argsort(stable=True).view(len(tokens), -1))
    return _LinearMap.apply(tokens, routes.copy, routes.sum), weights, routes, *rest


def _unpermute(rows: Tensor, routes: _Routes, **_: Any) -> Tensor:
    return _LinearMap.apply(rows, routes.sum, routes.copy)
