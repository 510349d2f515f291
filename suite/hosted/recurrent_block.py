"""Blocks that carry a state from token to token, which must not run on from one sequence into the next."""

from typing import Any

from torch import Tensor, nn


def host(layer: nn.Module) -> None:
    for mixer in layer.children():
        if any(isinstance(part, nn.Conv1d) for part in mixer.children()):
            _lead_to_context(mixer)


def _lead_to_context(mixer: Any) -> None:
    own = mixer.forward

    def forward(hidden_states: Tensor, *rest: Any, **keywords: Any) -> Tensor:
        return mixer.binding.context.mix(mixer.layer_number, mixer, lambda x: own(x, *rest, **keywords), hidden_states)

    mixer.forward = forward
