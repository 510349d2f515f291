"""Calling a layer a second time, long after the first, as recomputation does."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from suite.hosted.build import decoder_layers

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def as_they_are_now(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Arguments:
    """Layers may hand each other keys or earlier outputs in a dictionary or a list, which later ones change."""

    def kept(value: Any) -> Any:
        return copy.copy(value) if isinstance(value, Mapping | list) else value

    return tuple(map(kept, arguments)), {name: kept(value) for name, value in keywords.items()}


def output_states(result: Any) -> Tensor:
    return result if isinstance(result, Tensor) else result[0]


@torch.no_grad()
def repeat_problem(model: Any, tokens: Tensor) -> str | None:
    """A layer that changes its input in place, or remembers its last call, would give wrong gradients."""
    calls: list[tuple[nn.Module, Arguments]] = []
    outputs: list[Tensor] = []
    hooks = []
    for layer in decoder_layers(model):
        hooks += [
            layer.register_forward_pre_hook(
                lambda layer, *given: calls.append((layer, as_they_are_now(*given))), with_kwargs=True
            ),
            layer.register_forward_hook(lambda _, __, result: outputs.append(output_states(result).clone())),
        ]
    model(input_ids=tokens, use_cache=False)
    for hook in hooks:
        hook.remove()

    model(input_ids=tokens.flip(1), use_cache=False)  # a pipeline runs other microbatches in between
    for (layer, (arguments, keywords)), first in reversed(list(zip(calls, outputs, strict=True))):
        if not torch.allclose(output_states(layer(*arguments, **keywords)), first, rtol=1e-5, atol=1e-6):
            return "its layers give other results when they are called again"
    return None
