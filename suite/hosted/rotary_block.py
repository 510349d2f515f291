"""LongRoPE and dynamic RoPE, whose frequencies depend on the sequence's length.

transformers takes that from the largest position in the row, so one long sequence would change all the others.
"""

import copy
import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from suite.hosted.context import Binding


def host(model: nn.Module, binding: Binding) -> None:
    for module in model.modules():
        if _limits(module):
            _rotate_by_sequence(module, binding)


def length_limit(model: nn.Module) -> int | None:
    """The length up to which all sequences have the same frequencies, or None if they always have."""
    return min((limit for module in model.modules() for limit in _limits(module).values()), default=None)


def _kinds(module: Any) -> dict[str | None, str]:
    """A rotary module's type of RoPE for each type of layer, or under None for all layers."""
    kinds = vars(module).get("rope_type") or {}
    return kinds if isinstance(kinds, dict) else {None: kinds}


def _limits(module: Any) -> dict[str | None, int]:
    limits = {}
    for layer_type, kind in _kinds(module).items():
        if kind == "longrope":
            parameters = module.config.rope_parameters
            limits[layer_type] = parameters.get(layer_type, parameters)["original_max_position_embeddings"]
        elif "dynamic" in kind:
            limits[layer_type] = module.config.max_position_embeddings
    return limits


def _rotate_by_sequence(rotary: Any, binding: Binding) -> None:
    kinds, limits, own = _kinds(rotary), _limits(rotary), type(rotary).forward

    @functools.lru_cache(maxsize=16)
    def fixed_at(length: int, layer_type: str | None, device: torch.device) -> nn.Module:
        """A copy of the module that has the frequencies of this length, and takes them for constant."""
        frequencies, scaling = ROPE_INIT_FUNCTIONS[kinds[layer_type]](
            rotary.config, seq_len=length, layer_type=layer_type
        )
        prefix = f"{layer_type}_" if layer_type else ""
        fixed = copy.copy(rotary)
        fixed._buffers = rotary._buffers | {f"{prefix}inv_freq": frequencies.to(device, non_blocking=True)}
        setattr(fixed, f"{prefix}attention_scaling", scaling)
        fixed.rope_type = {layer_type: "default"} if layer_type else "default"
        return fixed

    def forward(x: Tensor, position_ids: Tensor, layer_type: str | None = None) -> Any:
        named = {"layer_type": layer_type} if layer_type else {}
        if layer_type not in limits:
            return own(rotary, x, position_ids, **named)
        limit = limits[layer_type]
        longest = limit + 1 if kinds[layer_type] == "longrope" else None  # it has only two sets of frequencies
        lengths = np.clip(binding.context.sequence_lengths, limit, longest)
        distinct = np.unique(lengths).tolist()
        if len(distinct) == 1:
            return own(fixed_at(distinct[0], layer_type, x.device), x, position_ids, **named)
        tables: Any = None
        for length in distinct:
            chosen = torch.from_numpy(lengths == length).to(x.device, non_blocking=True)
            # Without the others' positions, since PhiMoE looks at the largest itself.
            new = own(fixed_at(length, layer_type, x.device), x, position_ids.where(chosen, 0), **named)
            tables = new if tables is None else _merged(chosen, new, tables)
        return tables

    rotary.forward = forward


def _merged(chosen: Tensor, new: Any, old: Any) -> Any:
    """Tables are cosines and sines, or one complex tensor, of [1, tokens, dim]."""
    if isinstance(new, Tensor):
        return new.where(chosen[:, None], old)
    return tuple(_merged(chosen, *pair) for pair in zip(new, old, strict=True))
