"""Building transformers' model of a config without its weights, and finding its parts."""

from typing import Any

import torch
import transformers
from torch import nn


def read_config(fields: dict[str, Any]) -> Any:
    """transformers' config for the fields of a config.json."""
    return transformers.CONFIG_MAPPING[fields["model_type"]].from_dict(dict(fields))


def meta_model(config: Any, dtype: torch.dtype) -> Any:
    """The causal language model, with its own eager code and no memory behind its tensors."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="eager")
    return model.eval()  # no dropout, as in the rest of the suite


def decoder_layers(model: Any) -> nn.ModuleList:
    count = model.config.get_text_config().num_hidden_layers
    return next(
        each for each in model.get_decoder().modules() if isinstance(each, nn.ModuleList) and len(each) == count
    )


def compute_buffers(model: Any, device: torch.device) -> None:
    """Fill the buffers that no file holds, such as RoPE's frequencies. Call it while the weights are on meta."""
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    model.initialize_weights()
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))


def allocate(model: nn.Module, device: torch.device) -> None:
    """Give the parameters memory, uninitialised. They stay the same objects, with their attributes and ties."""
    for parameter in model.parameters():
        if parameter.is_meta:
            real = nn.Parameter(torch.empty_like(parameter, device=device))
            real.__dict__.update(parameter.__dict__)
            torch.utils.swap_tensors(parameter, real)
