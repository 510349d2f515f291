"""Replacements for three functions of megatron-core, on every device."""

from typing import Any

from megatron.core.tensor_parallel import mappings
from megatron.core.transformer.moe import moe_utils, token_dispatcher
from torch import Tensor

from suite.device.expert_rows import Routes

_megatron_reduce = mappings._reduce


def install() -> None:
    mappings._reduce = _reduce
    token_dispatcher.permute = _permute
    token_dispatcher.unpermute = _unpermute


def _reduce(x: Tensor, group: Any) -> Tensor:
    """Given a tensor that is not contiguous, 0.16 sums a copy over the ranks and returns the original."""
    return _megatron_reduce(x.contiguous(), group)


def _permute(tokens: Tensor, routing_map: Tensor, **options: Any) -> tuple[Any, ...]:
    """Megatron's still finds the order, on tokens of no width. The dispatcher hands `routes` on to `_unpermute`."""
    _, weights, token_of_row, *rest = moe_utils.permute(tokens.detach()[:, :0], routing_map, **options)
    routes = Routes(token_of_row, token_of_row.argsort(stable=True).view(len(tokens), -1))
    return routes.to_rows(tokens), weights, routes, *rest


def _unpermute(rows: Tensor, routes: Routes, **_: Any) -> Tensor:
    return routes.to_tokens(rows)
