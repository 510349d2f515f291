"""Blocks that carry a state from token to token, which must not run on from one sequence into the next."""

import inspect
import types
from typing import Any

from torch import Tensor, nn
from transformers import GradientCheckpointingLayer
from transformers.activations import ACT2FN

from suite.hosted.context import UnsupportedBlock

_STATE_ARGUMENTS = {"cache", "cache_params", "past_key_values", "layer_past", "state"}


def host(layer: nn.Module) -> None:
    for part in layer.children():
        if "ALL_ATTENTION_FUNCTIONS" in _names_used(part):
            continue
        if is_delta_net(part):
            _fork_states(part)
        elif _carries_state(part):
            _repeat_prefixes(part)
        else:
            host(part)


def is_delta_net(module: nn.Module) -> bool:
    """Whether all that it does across tokens is one short convolution and the gated delta rule."""
    names = _names_used(module)
    return "torch_chunk_gated_delta_rule" in names and bool(names & {"causal_conv1d_forward", "causal_conv1d_fn"})


def _own_forward(module: nn.Module) -> Any:
    return inspect.unwrap(type(module).forward)


def _names_used(module: nn.Module) -> set[str]:
    return set(_own_forward(module).__code__.co_names)


def _carries_state(module: nn.Module) -> bool:
    is_layer = isinstance(module, GradientCheckpointingLayer)
    if is_layer or any("ALL_ATTENTION_FUNCTIONS" in _names_used(part) for part in module.modules()):
        return False
    takes_state = _STATE_ARGUMENTS & set(inspect.signature(_own_forward(module)).parameters)
    return bool(takes_state) or any(isinstance(part, nn.Conv1d) for part in module.children())


def _fork_states(mixer: Any) -> None:
    """Give this one module a copy of its `forward` that calls the context. The family's code stays as it is."""

    def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, **_: Any) -> Tensor:
        out = mixer.binding.context.convolve(mixer.layer_number, x.squeeze(0).T, weight, bias)
        return (ACT2FN[activation](out) if activation else out).T[None]

    def convolve_by(conv: Any, x: Tensor, *_: Any, activation: str | None, **__: Any) -> Tensor:
        if conv.dilation != (1,):
            raise UnsupportedBlock("its DeltaNet layers have a dilated convolution")
        return convolve(x, conv.weight[:, 0], conv.bias, activation)

    def scan(q: Tensor, k: Tensor, v: Tensor, *, g: Tensor, beta: Tensor, **options: Any) -> tuple[Tensor, None]:
        if not options.get("use_qk_l2norm_in_kernel"):
            raise UnsupportedBlock("its DeltaNet layers do not normalise their keys")
        inputs = (x.squeeze(0) for x in (q, k, v, g, beta))  # indexing would copy in backward
        return mixer.binding.context.scan(mixer.layer_number, *inputs)[None], None

    own = _own_forward(mixer)
    names = own.__globals__ | {
        "causal_conv1d_fn": convolve,  # transformers 5.19
        "causal_conv1d_forward": convolve_by,  # transformers 5.27
        "torch_chunk_gated_delta_rule": scan,
    }
    forward = types.FunctionType(own.__code__, names, own.__name__, own.__defaults__, own.__closure__)
    mixer.forward = types.MethodType(forward, mixer)


def _repeat_prefixes(mixer: Any) -> None:
    own = mixer.forward
    first = next(iter(inspect.signature(own).parameters))

    def forward(*given: Any, **keywords: Any) -> Any:
        hidden, *rest = given or [keywords.pop(first)]
        results: list[Any] = []

        def run(x: Tensor) -> Tensor:
            results[:] = [own(x, *rest, **keywords)]
            return results[0][0] if isinstance(results[0], tuple) else results[0]

        out = mixer.binding.context.mix(mixer.layer_number, mixer, run, hidden)
        if results and isinstance(results[0], tuple):  # the others are states or attention weights
            return out, *[None] * (len(results[0]) - 1)
        return out

    mixer.forward = forward
