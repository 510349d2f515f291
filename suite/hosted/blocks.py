"""Finding each kind of block in a model, and leading it to the caller's context."""

from typing import Any

from suite.hosted import attention_block, expert_block, pointwise_block, recurrent_block, rotary_block, router_block
from suite.hosted.build import decoder_layers
from suite.hosted.context import Binding


def host(model: Any) -> Binding:
    """From now on, a row that the model is given may hold several sequences."""
    binding = Binding()
    for number, layer in enumerate(decoder_layers(model)):
        for module in layer.modules():
            vars(module).update(binding=binding, layer_number=number)
        attention_block.host(layer)
        recurrent_block.host(layer)
        router_block.host(layer)
    rotary_block.host(model, binding)
    pointwise_block.host(model)
    config = model.config.get_text_config()
    config._attn_implementation_internal = attention_block.NAME
    config._experts_implementation_internal = expert_block.NAME
    return binding
