"""Building transformers' model of a config without its weights, and finding its parts."""

import copy
import itertools
from collections.abc import Iterable
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from suite.common.errors import ConfigError
from suite.hosted.outline import outline_of
from suite.hosted.precision import keep_in_float32
from suite.models.tower import WITH_TOWER


def read_config(fields: dict[str, Any]) -> Any:
    """transformers' config for the fields of a config.json."""
    kind = fields.get("model_type")
    if kind == "mistral" and "layer_types" in fields:  # as AutoConfig reads it
        kind = "ministral"
        fields = fields | {"model_type": kind}
    if kind in transformers.CONFIG_MAPPING:
        config_class = transformers.CONFIG_MAPPING[kind]
        return config_class.from_dict(config_class._decode_special_floats(copy.deepcopy(fields)))
    unknown = f"transformers {transformers.__version__} has no model type {kind!r}"
    if "auto_map" in fields:
        raise ConfigError(
            f"{unknown}, and hetsuite never runs the code that comes with a model (`auto_map`, trust_remote_code). "
            "Use a copy of the model that was converted for transformers, or a newer transformers."
        )
    raise ConfigError(f"{unknown}. Check `model_type`, or install a newer transformers.")


def language_model(config: Any, dtype: torch.dtype, **options: Any) -> Any:
    """transformers' model as it is, on the default device, with dropout off as in the rest of the suite."""
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if is_causal and not has_tower(config):
        auto_class = transformers.AutoModelForCausalLM
    elif type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        auto_class = transformers.AutoModelForImageTextToText
    else:
        kind = "model for images" if is_causal else "causal language model"
        raise ConfigError(f"transformers has no {kind} of the type {config.model_type!r}.")
    options = {"attn_implementation": "eager"} | options
    model = auto_class.from_config(copy.deepcopy(config), dtype=dtype, **options)
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.is_floating_point())  # as after `from_pretrained`
    return model.eval()


def meta_model(config: Any, dtype: torch.dtype) -> Any:
    """The weights that a run uses, with no memory behind them. The model's `outline` says which are used where."""
    with torch.device("meta"):
        model = language_model(config, dtype)
    model.to("meta")  # `torch.normal` and its like ignore the default device
    keep_in_float32(model)
    model.outline = outline_of(model, decoder_layers(model))
    release(model, model.outline.unused - tower_names(model), torch.device("meta"))
    return model


def has_tower(config: Any) -> bool:
    return getattr(config, WITH_TOWER, False)


def tower_modules(model: Any) -> dict[str, nn.Module]:
    """The tower and the aligner, by their paths: all that stands beside the decoder."""
    if not has_tower(model.config):
        return {}
    beside = model.base_model.named_children()
    return {f"{model.base_model_prefix}.{name}": child for name, child in beside if child is not model.get_decoder()}


def tower_names(model: Any) -> set[str]:
    return {f"{path}.{name}" for path, module in tower_modules(model).items() for name in module.state_dict()}


def decoder_layers(model: Any) -> nn.ModuleList:
    count = getattr(model.config.get_text_config(decoder=True), "num_hidden_layers", None)
    lists = []
    for module in itertools.chain(model.get_decoder().modules(), model.modules()):
        if isinstance(module, nn.ModuleList):
            if len(module) == count:
                return module
            lists.append(module)
    return lists[0]  # the config counts something else


def release(model: nn.Module, names: Iterable[str], device: torch.device) -> None:
    """These are no longer weights of the model. Code that still reads them finds zeros, which take no memory."""
    for name in names:
        module, attribute, tensor = _remove(model, name)
        setattr(module, attribute, torch.zeros((), dtype=tensor.dtype, device=device).expand(tensor.shape))


def freeze(model: nn.Module, names: Iterable[str]) -> None:
    """As buffers, these parameters are loaded and saved, but no optimizer decays them or waits for their gradients."""
    for name in names:
        module, attribute, tensor = _remove(model, name)
        module.register_buffer(attribute, tensor.detach())


def _remove(model: nn.Module, name: str) -> tuple[nn.Module, str, Tensor]:
    path, _, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    tensor = getattr(module, attribute)
    delattr(module, attribute)
    return module, attribute, tensor


def compute_buffers(model: Any, device: torch.device) -> None:
    """Fill the buffers that no file holds, such as RoPE's frequencies. Call it while the weights are on meta."""
    stored = model.state_dict().keys()
    computed = [
        (module, name)
        for path, module in model.named_modules()
        for name, _ in module.named_buffers(recurse=False, remove_duplicate=False)
        if f"{path}.{name}".lstrip(".") not in stored
    ]
    for module in model.modules():
        if not any(True for _ in module.buffers()):
            module._is_hf_initialized = True  # even on meta, drawing weights takes time
    for module, name in computed:
        setattr(module, name, torch.zeros_like(getattr(module, name), device="cpu"))
    model.initialize_weights()
    for module, name in computed:
        setattr(module, name, getattr(module, name).to(device))


def allocate(model: nn.Module, device: torch.device) -> None:
    """Give the weights memory. Parameters are uninitialised, and stay the same objects, with their attributes."""
    for parameter in model.parameters():
        if parameter.is_meta:
            real = nn.Parameter(torch.empty_like(parameter, device=device), parameter.requires_grad)
            real.__dict__.update(parameter.__dict__)
            torch.utils.swap_tensors(parameter, real)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            if buffer.is_meta:
                zeros = torch.zeros_like(buffer, device=device)
                zeros.__dict__.update(buffer.__dict__)
                setattr(module, name, zeros)
