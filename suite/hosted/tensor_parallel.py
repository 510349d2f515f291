"""Cutting a stage's blocks down to one tensor-parallel rank's units, and joining the ranks' work around them.

Every parameter ends up as one of three kinds. A split one has a `share`. A whole one with `partial_gradient` gets only
this rank's term of its gradient, to be summed once per step. Any other has the same whole gradient on all ranks.
"""

import functools
from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from suite.hosted.ranks import Ranks
from suite.hosted.shares import Block, blocks_of
from suite.hosted.stage import Stage
from suite.hosted.stored_names import TensorShare
from suite.models.splits import Part


class Linear(nn.Linear):
    """What a stage's plain linear layers become. A trainer gives them a `product` of its own."""

    product = staticmethod(F.linear)
    defers_bias = False  # until the ranks' outputs are summed

    def forward(self, x: Tensor) -> Tensor:
        return self.product(x, self.weight, None if self.defers_bias else self.bias)


def split_stage(stage: Stage, ranks: Ranks, sequence_parallel: bool, recomputed: Collection[nn.Module] = ()) -> None:
    """With `sequence_parallel`, the stage then takes and gives this rank's stretch of the tokens."""
    if ranks.size > 1:
        for parameter in stage.parameters():
            is_expert = not getattr(parameter, "allreduce", True)
            parameter.partial_gradient = sequence_parallel and not is_expert  # type: ignore[attr-defined]
        for layer in stage.own_layers:
            for block in list(blocks_of(layer)):
                _cut(block, ranks)
                _enter(block.module, ranks, sequence_parallel, keeps_input=layer in recomputed)
                _leave(block.module.get_submodule(block.output), ranks, sequence_parallel)
    for module in stage.modules():
        if type(module) is nn.Linear:
            module.__class__ = Linear


def _cut(block: Block, ranks: Ranks) -> None:
    module = block.module
    for name in block.split_names():
        owner_name, _, own_name = name.rpartition(".")
        owner = module.get_submodule(owner_name)
        whole = getattr(owner, own_name)
        if owner_name == block.output:
            share = TensorShare(1, [ranks.own(whole.size(1))])
        else:
            share = TensorShare(0, _stretches(block.rows[owner_name or own_name], ranks))
        pieces = [whole.detach().narrow(share.dim, stretch.start, len(stretch)) for stretch in share.stretches]
        parameter: Any = nn.Parameter(torch.cat(pieces, share.dim), whole.requires_grad)
        parameter.share = share
        setattr(owner, own_name, parameter)

    for name, child in module.named_children():
        if name in block.whole:
            for parameter in child.parameters():
                parameter.partial_gradient = True
        if name in block.wide_norms:
            child.forward = functools.partial(_wide_norm, child, block.wide_norms[name], ranks)
        if isinstance(child, nn.Conv1d):
            child.in_channels = child.out_channels = child.groups = len(child.weight)
        if isinstance(child, nn.Linear):
            child.out_features, child.in_features = child.weight.shape
        if any(part.count < ranks.size for part in block.rows.get(name, ())):
            child.register_forward_hook(functools.partial(_whole_units, block.rows[name], ranks))

    vars(module).update(_own_sizes(module, block, ranks))
    if hasattr(module, "config"):
        module.config = _Overridden(module.config, _own_sizes(module.config, block, ranks))


def _stretches(parts: list[Part], ranks: Ranks) -> list[range]:
    stretches, start = [], 0
    for part in parts:
        own = ranks.own(part.width)
        stretches.append(range(start + own.start, start + own.stop))
        start += part.width
    return stretches


def _own_sizes(owner: Any, block: Block, ranks: Ranks) -> dict[str, int]:
    sizes = {name: vars(owner).get(name) for name in block.sizes}
    return {name: max(size // ranks.size, 1) for name, size in sizes.items() if isinstance(size, int)}


class _Overridden:
    """A config with some other values."""

    def __init__(self, config: Any, values: dict[str, int]) -> None:
        vars(self).update(values, _config=config)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)


def _whole_units(parts: list[Part], ranks: Ranks, _: nn.Module, __: Any, output: Tensor) -> Tensor:
    """With more ranks than units, each rank projects some of a unit and needs all of it."""
    outputs = list(output.split([part.width // ranks.size for part in parts], dim=-1))
    for index, part in enumerate(parts):
        if part.count < ranks.size:
            by_unit = ranks.gather(outputs[index][None]).chunk(part.count)
            outputs[index] = torch.cat(by_unit[ranks.rank * part.count // ranks.size].unbind(), dim=-1)
    return torch.cat(outputs, dim=-1)


def _wide_norm(norm: Any, part: Part, ranks: Ranks, x: Tensor) -> Tensor:
    """RMSNorm over all ranks' heads. They exchange one number per token."""
    squares = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32).square()
    mean = ranks.fan_out(ranks.fan_in(squares)) / (x.size(-1) * ranks.size)
    eps = norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps
    first = ranks.rank * part.count // ranks.size * (part.width // part.count)
    return (x * torch.rsqrt(mean + eps)).to(x.dtype) * norm.weight[first : first + x.size(-1)]


def _enter(block: Any, ranks: Ranks, sequence_parallel: bool, keeps_input: bool) -> None:
    """A block takes [1, tokens, hidden] or [tokens, hidden], and needs all the tokens."""
    inner = block.forward

    def forward(hidden_states: Tensor, *rest: Any, **keywords: Any) -> Any:
        if not sequence_parallel:
            return inner(ranks.fan_out(hidden_states), *rest, **keywords)
        own = hidden_states.flatten(0, -2)
        whole = ranks.gather(own)
        result = inner(_shaped_like(hidden_states, whole), *rest, **keywords)
        output = result[0] if isinstance(result, tuple) else result
        if output.requires_grad and not keeps_input:
            _free_until_backward(output, whole.data, own.detach(), ranks)
        return result

    block.forward = forward


def _free_until_backward(output: Tensor, whole: Tensor, own: Tensor, ranks: Ranks) -> None:
    """The block's first linear layers keep its input. Gathering it again is what makes sequence parallelism save it."""
    waiting = [(whole, own)]

    def refill(_: Tensor) -> None:
        whole, own = waiting.pop()  # the hook outlives this block's backward, so it must let go of them
        whole.untyped_storage().resize_(whole.nbytes)
        ranks.gather_into(whole, own)

    whole.untyped_storage().resize_(0)
    output.register_hook(refill)


def _leave(linear: Any, ranks: Ranks, sequence_parallel: bool) -> None:
    def add_up(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        if sequence_parallel:
            total = _shaped_like(output, ranks.scatter_sum(output.flatten(0, -2)))
        else:
            total = ranks.fan_in(output)
        return total if linear.bias is None else total + linear.bias

    linear.defers_bias = True
    linear.register_forward_hook(add_up)


def _shaped_like(original: Tensor, tokens: Tensor) -> Tensor:
    return tokens[None] if original.dim() == 3 else tokens
