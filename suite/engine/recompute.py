"""Recomputing runs of hosted layers, which transformers' own loop calls one at a time.

The first pass builds the graph, but keeps none of its tensors. When backward asks for one, the run is repeated.
"""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.tensor_parallel import random
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from suite.hosted.context import Binding
from suite.hosted.repeats import as_they_are_now, output_states


def recomputed_runs(layers: list[nn.Module], config: Any) -> list[list[nn.Module]]:
    """By Megatron's settings. Only the input of each run is kept."""
    if config.recompute_granularity != "full":
        return []
    count = config.recompute_num_layers
    if config.recompute_method == "block":
        return [[layer] for layer in layers[:count]]
    return [layers[start : start + count] for start in range(0, len(layers), count)]


def recompute(layers: list[nn.Module], binding: Binding) -> None:
    """Make these consecutive layers one run."""
    unfinished: list[_Run] = []

    def forward(layer: nn.Module, inner: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if not torch.is_grad_enabled():
            return inner(*arguments, **keywords)
        run = unfinished.pop() if unfinished else None
        if run is None or not run.leads_to(arguments):  # a model may change the hidden states between its layers
            run = _Run(binding)
        if layer is not layers[-1]:
            unfinished.append(run)
        return run.call(inner, arguments, keywords)

    for layer in layers:
        layer.forward = functools.partial(forward, layer, layer.forward)


@dataclass(frozen=True)
class _Call:
    function: Callable[..., Any]
    arguments: tuple[Any, ...]  # after a run's first call, without the hidden states
    keywords: dict[str, Any]


class _Saved:
    """The graph holds this in place of a tensor, and lets go of it when its node is done."""

    tensor: Tensor | None = None


class _Run:
    """One microbatch's pass through a run of layers."""

    def __init__(self, binding: Binding) -> None:
        self._binding, self._context = binding, binding.context
        self._random_states = random._get_all_rng_states()  # for LoRA's dropout
        self._calls: list[_Call] = []
        self._saved: list[weakref.ref[_Saved]] = []

    def leads_to(self, arguments: tuple[Any, ...]) -> bool:
        return bool(arguments) and arguments[0] is self._output()

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        kept = arguments[1:] if self._calls else arguments
        self._calls.append(_Call(function, *as_they_are_now(kept, keywords)))
        with saved_tensors_hooks(self._pack, self._unpack):
            result = function(*arguments, **keywords)
        self._output = weakref.ref(output_states(result))
        return result

    def _pack(self, _: Tensor) -> Any:
        saved = _Saved()
        self._saved.append(weakref.ref(saved))
        return saved

    def _unpack(self, saved: Any) -> Tensor:
        if self._calls:
            for reference, tensor in zip(self._saved, self._repeat(), strict=True):
                if (waiting := reference()) is not None:
                    waiting.tensor = tensor
        return saved.tensor

    def _repeat(self) -> list[Tensor]:
        """What the layers save for backward, in order."""
        tensors: list[Tensor] = []
        calls, self._calls = self._calls, []
        self._binding.context = self._context  # a pipeline has run other microbatches since
        collecting = saved_tensors_hooks(lambda tensor: tensors.append(tensor.detach()), lambda nothing: nothing)
        with random._fork_rng(), torch.enable_grad(), collecting:
            random._set_all_rng_states(*self._random_states)
            hidden: tuple[Tensor, ...] = ()
            for call in calls:
                hidden = (output_states(call.function(*hidden, *call.arguments, **call.keywords)),)
        collected = tensors.copy()
        tensors.clear()  # the second graph refers to this list, and a layer may have kept some of that graph
        return collected
