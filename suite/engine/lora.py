"""LoRA on Megatron's parallel linear layers. Ranks exchange only the adapters' narrow inner activations."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor, nn

from suite.engine.decoder import Decoder
from suite.engine.mapping import linear_layers
from suite.models.architecture import Architecture
from suite.weights.adapters import Adapters

if TYPE_CHECKING:
    from suite.hosted.lora import Adapter


class Lora(nn.Module):
    """The adapters of the projections that one Megatron layer fuses, each with its own A and B as in PEFT.

    A column-parallel layer shards B's rows and copies A; a row-parallel one shards A's columns and copies B.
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
            copied.sequence_parallel = self.sequence_parallel
        # Registered here too, as overlapped parameter gathers wait in the forward of a parameter's direct owner.
        for index, parameter in enumerate([*self.down, *self.up]):
            self.register_parameter(f"factor{index}", parameter)
        linear.lora = self
        linear.register_forward_hook(self._add_to_output)

    def _add_to_output(self, _: nn.Module, inputs: tuple[Tensor], output: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
        return (output[0] + self(inputs[0]), output[1]) if self.enabled else output

    def forward(self, x: Tensor) -> Tensor:
        inner = torch.cat([F.linear(self._dropout(x), down) for down in self.down], dim=-1)
        inner = self._exchange(inner) * self.adapters.scale
        parts = inner.split(self.adapters.rank, dim=-1)
        deltas = {name: F.linear(part, up) for name, part, up in zip(self.modules_adapted, parts, self.up, strict=True)}
        fused = [  # zeros for the projections that have no adapter
            deltas[name] if name in deltas else inner.new_zeros(len(inner), 1, width)
            for name, width in self.widths.items()
        ]
        return fused[0] if len(fused) == 1 else torch.cat(fused, dim=-1)

    def _exchange(self, inner: Tensor) -> Tensor:
        if self.column and self.sequence_parallel:
            return tensor_parallel.gather_from_sequence_parallel_region(inner, group=self.tp)
        if self.column:
            return tensor_parallel.copy_to_tensor_model_parallel_region(inner, self.tp)
        if self.sequence_parallel:
            return tensor_parallel.reduce_scatter_to_sequence_parallel_region(inner, self.tp)
        return tensor_parallel.reduce_from_tensor_model_parallel_region(inner, self.tp)

    def _dropout(self, x: Tensor) -> Tensor:
        if not (self.training and self.adapters.dropout):
            return x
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
