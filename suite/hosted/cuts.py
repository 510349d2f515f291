"""Where a pipeline can cut a model: only the hidden states cross a cut, so no layer may need more from before it."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from suite.hosted.build import decoder_layers
from suite.hosted.outline import Outline
from suite.hosted.stand_ins import (
    hidden_states_of,
    leave,
    passing_on,
    replaced_forwards,
    run_until_left,
    with_hidden_states,
)


@torch.no_grad()
def refused_cuts(model: Any, outline: Outline, tokens: Tensor) -> dict[int, str]:
    """Runs each layer of a small model as a stage, and starts that stage ever earlier until its output is right."""
    layers = decoder_layers(model)
    every_cut = range(1, len(layers))
    if shared := outline.before & outline.after:
        return dict.fromkeys(every_cut, f"{min(shared)} is used both before the layers and after them")
    calls = _calls(model, layers, tokens)
    if [module for module, _ in calls] != [*layers, model.get_output_embeddings()]:
        return dict.fromkeys(every_cut, "the layers do not run once each, in order")

    inputs = [hidden for _, hidden in calls]
    refused: dict[int, str] = {}
    for number in every_cut:
        for start in range(number, 0, -1):
            if start in refused:
                continue
            if _is_exact(model, outline, range(start, number + 1), tokens, inputs):
                break
            refused[start] = f"layer {number} needs more from before it than the hidden states"
    return dict(sorted(refused.items()))


def _calls(model: Any, layers: nn.ModuleList, tokens: Tensor) -> list[tuple[nn.Module, Tensor]]:
    calls = []

    def note(module: nn.Module, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        calls.append((module, hidden_states_of(args, keywords).clone()))

    modules = [*layers, model.get_output_embeddings()]
    hooks = [module.register_forward_pre_hook(note, with_kwargs=True) for module in modules]
    model(input_ids=tokens, use_cache=False)
    for hook in hooks:
        hook.remove()
    return calls


def _is_exact(model: Any, outline: Outline, own: range, tokens: Tensor, inputs: list[Tensor]) -> bool:
    """As on a later stage, the table and the other weights before the layers are zeros."""
    layers = list(decoder_layers(model))
    table = model.get_input_embeddings()
    forwards = dict.fromkeys(layers[: own.start], passing_on(outline.tuple_size))
    forwards[[*layers, model.get_output_embeddings()][own.stop]] = leave
    forwards[table] = lambda tokens: table.weight.new_zeros(*tokens.shape, table.embedding_dim)
    zeros = {name: torch.zeros_like(functools.reduce(getattr, name.split("."), model)) for name in outline.before}

    def run(**keywords: Any) -> None:
        torch.func.functional_call(model, zeros, kwargs=keywords, tie_weights=False)

    def take_input(_: nn.Module, args: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, Any]:
        return with_hidden_states(inputs[own.start].clone(), args, keywords)

    with replaced_forwards(forwards), layers[own.start].register_forward_pre_hook(take_input, with_kwargs=True):
        try:
            out = run_until_left(run, input_ids=tokens, use_cache=False)
        except Exception:  # the layer looked for what an earlier one leaves behind
            return False
    return torch.allclose(out, inputs[own.stop], rtol=1e-6, atol=1e-7)
