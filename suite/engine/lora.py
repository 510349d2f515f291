"""LoRA on Megatron's parallel linear layers. It computes the layer's own product too, so that no sum costs a pass."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor, nn

from suite.device import low_rank
from suite.engine.decoder import Decoder
from suite.engine.mapping import linear_layers
from suite.models.architecture import Architecture
from suite.weights.adapters import Adapters

if TYPE_CHECKING:
    from suite.hosted.lora import Adapter


class Lora(nn.Module):
    """The adapters of the projections that one Megatron layer fuses, each with its own A and B as in PEFT.

    A column-parallel layer shards B's rows and copies A; a row-parallel one shards A's columns and copies B.
    Each rank has only a part of a copied factor's gradient.
    """

    def __init__(self, linear: Any, widths: dict[str, int], adapters: Adapters) -> None:
        """`widths` gives each fused projection's outputs on this rank, in order."""
        super().__init__()
        self.enabled = True
        self.widths, self.adapters = widths, adapters
        self.modules_adapted = [module for module in widths if module in adapters.modules]
        self.tp, self.sequence_parallel = linear.tp_group, linear.sequence_parallel
        self.column = isinstance(linear, tensor_parallel.ColumnParallelLinear)
        new = linear.weight.new_zeros
        self.down = nn.ParameterList(new(adapters.rank, linear.weight.size(1)) for _ in self.modules_adapted)
        self.up = nn.ParameterList(new(widths[module], adapters.rank) for module in self.modules_adapted)
        for copied in self.down if self.column else self.up:
            copied.partial_gradient = self.tp.size() > 1
        # Registered here too, as overlapped parameter gathers wait in the forward of a parameter's direct owner.
        for index, parameter in enumerate([*self.down, *self.up]):
            self.register_parameter(f"factor{index}", parameter)
        linear.lora = self
        linear.forward = functools.partial(self._in_place_of, linear, linear.forward)

    def _in_place_of(self, linear: Any, without_adapters: Callable[..., Any], x: Tensor) -> tuple[Tensor, None]:
        return (self(x, linear.weight, linear.bias), None) if self.enabled else without_adapters(x)

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not self.column:
            x, inner = self._narrow(x)
            partial = low_rank.adapted_linear(x, weight, inner, self._joined_up())
            if self.sequence_parallel:
                return tensor_parallel.reduce_scatter_to_sequence_parallel_region(partial, self.tp)
            return tensor_parallel.reduce_from_tensor_model_parallel_region(partial, self.tp)
        if self.sequence_parallel:  # narrowed before it is gathered, so that backward keeps only this rank's tokens
            x, inner = self._narrow(x)
            x = tensor_parallel.gather_from_sequence_parallel_region(x, group=self.tp)
            inner = tensor_parallel.gather_from_sequence_parallel_region(inner, group=self.tp)
        else:
            x, inner = self._narrow(tensor_parallel.copy_to_tensor_model_parallel_region(x, self.tp))
        out = low_rank.adapted_linear(x, weight, inner, self._joined_up())
        return out if bias is None else out + bias

    def _narrow(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """`x` again, and its scaled products with each A, side by side."""
        if self.training and self.adapters.dropout:  # each adapter has a mask of its own
            inner = torch.cat([F.linear(self._dropout(x), down) for down in self.down], dim=-1)
        else:
            x, inner = low_rank.narrow(x, torch.cat(list(self.down)))
        return x, inner * self.adapters.scale

    def _joined_up(self) -> Tensor:
        """Each B in its projection's rows and its adapter's columns. A projection without an adapter has no columns."""
        if len(self.widths) == 1:
            return self.up[0]
        ups = dict(zip(self.modules_adapted, self.up, strict=True))
        blocks = [ups.get(name, self.up[0].new_empty(width, 0)) for name, width in self.widths.items()]
        return torch.block_diag(*blocks)

    def _dropout(self, x: Tensor) -> Tensor:
        # Ranks that hold the same input need the same mask, and the others each their own. Under sequence
        # parallelism Megatron has already switched to the per-rank generator.
        own = not self.column and not self.sequence_parallel
        with _own_random_state() if own else contextlib.nullcontext():
            return F.dropout(x, self.adapters.dropout)


def attach(chunk: Decoder, model: Architecture, adapters: Adapters) -> Iterator["Lora | Adapter"]:
    if chunk.hosted:
        from suite.hosted import lora as hosted_lora  # transformers takes seconds to import

        yield from hosted_lora.attach(chunk.decoder.stage, adapters, _own_random_state)
        return
    sizes = model.shapes()
    for linear, modules, split in linear_layers(chunk, model):
        ranks = linear.tp_group.size() if split == "rows" else 1
        if adapters.modules.keys() & modules:
            yield Lora(linear, {module: sizes[f"{module}.weight"][0] // ranks for module in modules}, adapters)


def _own_random_state() -> contextlib.AbstractContextManager[None]:
    return tensor_parallel.get_cuda_rng_tracker().fork()
