"""Finding each kind of block in a model, and leading it to the caller's context."""

from typing import Any

from suite.hosted import attention_block, expert_block, pointwise_block, recurrent_block, rotary_block, router_block
from suite.hosted.build import decoder_layers
from suite.hosted.context import Binding


def host(model: Any) -> Binding:
    """From now on, a row that the model is given may hold several sequences."""
    binding = host_in_turn(model, attention_block.NAME)
    for layer in decoder_layers(model):
        attention_block.host(layer)
        recurrent_block.host(layer)
        router_block.host(layer)
    rotary_block.host(model, binding)
    pointwise_block.host(model)
    return binding


def host_in_turn(model: Any, attention: str) -> Binding:
    """For one sequence at a time, only the experts change: transformers' leave an unused one's gradient to chance."""
    binding = Binding()
    for number, layer in enumerate(decoder_layers(model)):
        for module in layer.modules():
            vars(module).update(binding=binding, layer_number=number)
    config = model.config.get_text_config(decoder=True)
    config._attn_implementation_internal = attention
    config._experts_implementation_internal = expert_block.NAME
    return binding
