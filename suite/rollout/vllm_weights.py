"""New weights for a running vLLM, and proof that they arrived. vLLM itself only warns of those that it did not take."""

import json
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from suite.common.errors import ConfigError
from suite.models.architecture import Architecture
from suite.weights.adapters import PEFT_PREFIX, Adapters
from suite.weights.files import ADAPTER_FILE

NamedWeights = Iterable[tuple[str, Tensor]]

_BUILT_IN = "Remove `use_vllm` to use the built-in sampler."
_NESTED_TOWERS = ("siglip_vision_model", "clip_vision_model")  # in vLLM they have a level that transformers dropped
_GPT_OSS_EXPERTS = {
    "gate_up_proj": "w13_weight",
    "gate_up_proj_bias": "w13_bias",
    "down_proj": "w2_weight",
    "down_proj_bias": "w2_bias",
}


def reload_model(engine: Any, weights: NamedWeights, model: Architecture) -> None:
    sinks: dict[str, Tensor] = {}
    weights = _renamed(_as_vllm_wants(weights, model, engine.model_config.get_vocab_size()), engine)
    if model.family == "GptOss":
        # vLLM 0.32 copies its stacked experts and its sinks past the loaders, which on reloading loses them in silence.
        weights = setting_aside(_expert_by_expert(weights), sinks, r".*\.sinks")
    # It must be one call: with one for each bucket, layers that span two would be left wrong in silence.
    engine.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
    engine.apply_model(_repack_experts)
    if sinks:
        engine.apply_model(lambda network: _load_sinks(network, sinks))


def mark_unloaded(engine: Any) -> None:
    """Before the first weights, for `check_loaded`."""

    def fill(network: Any) -> None:
        for parameter in network.parameters():
            if parameter.is_floating_point():
                parameter.data.fill_(torch.nan)

    engine.apply_model(fill)


def check_loaded(engine: Any) -> None:
    def unloaded(network: Any) -> list[str]:
        return [name for name, weight in network.named_parameters() if weight.numel() and weight.isnan().all()]

    if missing := engine.apply_model(unloaded)[0]:
        problem = f"vLLM found no weights for {len(missing)} of its tensors, such as {missing[0]}"
        raise ConfigError(f"{problem}. {_BUILT_IN}")


def load_adapter(engine: Any, factors: dict[str, Tensor], adapters: Adapters, previous: Any) -> Any:
    """vLLM reads adapters only from files. Merging them instead would round small updates away in 16 bits."""
    from safetensors.torch import save_file
    from vllm.lora.request import LoRARequest

    number = 1
    if previous:
        engine.remove_lora(previous.lora_int_id)
        number += previous.lora_int_id
    with tempfile.TemporaryDirectory() as folder:
        stored = {PEFT_PREFIX + name: factor.cpu() for name, factor in _renamed(factors.items(), engine)}
        save_file(stored, Path(folder, ADAPTER_FILE))
        fields = {"r": adapters.rank, "lora_alpha": adapters.scale * adapters.rank, "target_modules": adapters.targets}
        Path(folder, "adapter_config.json").write_text(json.dumps(fields))
        request = LoRARequest(f"policy-{number}", number, folder)
        engine.add_lora(request)

    def unused(network: Any) -> set[str]:
        return network.lora_manager.get_adapter(number).loras.keys() - network.lora_manager.modules.keys()

    if ignored := engine.apply_model(unused)[0]:
        problem = f"vLLM has no layer for the adapter of {min(ignored)}"
        raise ConfigError(f"{problem}. Leave it out of `target_modules`, or remove `use_vllm`.")
    return request


def setting_aside(weights: NamedWeights, aside: dict[str, Tensor], pattern: str) -> Iterator[tuple[str, Tensor]]:
    for name, weight in weights:
        if re.fullmatch(pattern, name):
            aside[name] = weight
        else:
            yield name, weight


def _as_vllm_wants(weights: NamedWeights, model: Architecture, vocab: int) -> Iterator[tuple[str, Tensor]]:
    by_token = model.embedding_name, model.head_name, model.logits.bias_name
    for name, weight in weights:
        yield name, weight[:vocab] if name in by_token else weight
        if name == model.embedding_name and model.tied:
            yield model.head_name, weight[:vocab]  # vLLM 0.32 on a CPU would keep its packed copy of the old head


def _renamed(weights: NamedWeights, engine: Any) -> NamedWeights:
    config = engine.model_config.hf_config
    if not hasattr(config, "text_config"):  # the engine runs the text model without the model around it
        return ((name.replace("language_model.", ""), weight) for name, weight in weights)
    if hasattr(config, "vision_config") and config.vision_config.model_type in _NESTED_TOWERS:
        return ((re.sub(r"(vision_tower\.)(?!vision_model)", r"\1vision_model.", name), x) for name, x in weights)
    return weights


def _expert_by_expert(weights: NamedWeights) -> Iterator[tuple[str, Tensor]]:
    for name, weight in weights:
        module, _, attribute = name.rpartition(".")
        if attribute in _GPT_OSS_EXPERTS:
            yield from ((f"{module}.{number}.{_GPT_OSS_EXPERTS[attribute]}", x) for number, x in enumerate(weight))
        else:
            yield name, weight


@torch.no_grad()
def _load_sinks(network: Any, sinks: dict[str, Tensor]) -> None:
    network.load_weights(sinks.items())
    for layer in network.model.layers:
        layer.attn.attn.impl.sinks.copy_(layer.attn.sinks)  # some kernels keep a copy in float32


def _repack_experts(network: Any) -> None:
    """vLLM 0.32 on a CPU packs experts only when it first loads them, so reloaded ones would be read wrongly."""
    from vllm.platforms import current_platform

    for layer in network.modules() if current_platform.is_cpu() else ():
        if kernel := getattr(getattr(layer, "quant_method", None), "moe_kernel", None):
            kernel.fused_experts.process_weights_after_loading(layer)
