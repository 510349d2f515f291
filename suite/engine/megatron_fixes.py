"""Mending megatron-core, on every device."""

from typing import Any

from megatron.core.tensor_parallel import mappings
from torch import Tensor

_megatron_reduce = mappings._reduce


def install() -> None:
    mappings._reduce = _reduce


def gather_parameters_once(optimizers: list[Any]) -> None:
    """An MoE has two optimizers, and in 0.16 and 0.19 each gathers the parameters of both. Leave that to the last."""
    for optimizer in optimizers[:-1]:
        optimizer.model_chunks = []  # its other uses are for FSDP and FP8


def _reduce(x: Tensor, group: Any) -> Tensor:
    """Given a tensor that is not contiguous, 0.16 sums a copy over the ranks and returns the original."""
    return _megatron_reduce(x.contiguous(), group)
