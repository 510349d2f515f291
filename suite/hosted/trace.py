"""Looking at a model through transformers: its check, its shapes and its costs. models/trace_cache.py keeps the result.

As a program, it reads a config.json's fields from its input, and writes the result or the refusal to the files named.
"""

import contextlib
import json
import re
import sys
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import torch
import transformers
from torch import nn

from suite.common.errors import ConfigError
from suite.hosted.adaptable import held_tensors
from suite.hosted.build import decoder_layers, meta_model, read_config
from suite.hosted.cache_probe import cache_shape
from suite.hosted.check import check
from suite.hosted.cost_probe import layer_costs
from suite.hosted.expert_block import is_experts
from suite.hosted.head_classes import head_classes
from suite.hosted.image_check import check_images
from suite.hosted.precision import own_dtypes
from suite.hosted.router_block import describe_routers
from suite.hosted.shares import trace_splits
from suite.hosted.stated_sizes import stated_heads, stated_size
from suite.hosted.stored_names import stored_weights
from suite.models.tower import WITH_TOWER
from suite.models.traced import TracedArchitecture

_OTHER_TASKS = re.compile("For(TokenClassification|QuestionAnswering|MaskedLM|MultipleChoice)")


def encoded_trace(config: str) -> bytes:
    """It leaves no mark on the process that calls it."""
    with _quiet(), _own_random_state(), torch.inference_mode(False), torch.enable_grad():
        try:
            return msgspec.json.encode(trace(json.loads(config)))
        except ConfigError:
            raise
        except Exception as error:  # a model's code raises all kinds for a config that does not fit it
            reason = " ".join(f"{type(error).__name__}: {error}".split())[:500]
            problem = f"transformers {transformers.__version__} cannot build or run this model ({reason})"
            raise ConfigError(f"{problem}. Compare the file with the published one.") from error


def trace(fields: dict[str, Any]) -> TracedArchitecture:
    """A model whose images would not be exact may still train on text."""
    if WITH_TOWER not in fields:
        return _trace(fields)
    try:
        return _trace(fields)
    except Exception as error:  # a tower's code raises all kinds for inputs of another form
        reason = " ".join(str(error).split())[:200]
    text_only = _trace({name: value for name, value in fields.items() if name != WITH_TOWER})
    return replace(text_only, why_no_images=f"its shrunken copy fails the check with images ({reason})")


def _trace(fields: dict[str, Any]) -> TracedArchitecture:
    _check_classes(fields)
    verdict = check(fields)
    model = meta_model(read_config(fields), torch.float32)
    tower = None
    if WITH_TOWER in fields:
        tower, verdict = check_images(model, verdict)
    text, layers, stored = model.config.get_text_config(), decoder_layers(model), stored_weights(model)
    paths = {module: path for path, module in model.named_modules()}
    table, head = model.get_input_embeddings(), model.get_output_embeddings()

    def stored_name(module: nn.Module) -> str:
        return stored[f"{paths[module]}.weight"][0].name

    experts = [module for module in layers.modules() if is_experts(module)]
    routers = describe_routers(model)
    top_k = routers.top_k or stated_size(text, "num_experts_per_tok") or 1
    work, memory = layer_costs(read_config(fields), verdict, top_k)
    heads = stated_heads(text)
    return TracedArchitecture(
        family=type(model).__name__.removesuffix("ForCausalLM"),
        vocab=table.num_embeddings,
        hidden=head.in_features,
        ffn=stated_size(text, "moe_intermediate_size", "intermediate_size"),
        layers=len(layers),
        heads=heads.queries,
        kv_heads=heads.keys,
        head_dim=heads.dim,
        norm_eps=0.0,
        max_positions=_max_positions(text),
        tied=head.weight is table.weight,
        rope_frequencies=(),
        windows=(None,) * len(layers),
        classifier=any(name.endswith("ForSequenceClassification") for name in fields.get("architectures") or ()),
        experts=len(experts[0].get_parameter("down_proj")) if experts else 0,
        top_k=top_k if experts else 0,
        routers=routers,
        cache=cache_shape(read_config(fields), verdict),
        own_dtypes=own_dtypes(meta_model(read_config(fields), torch.bfloat16), stored),
        embedding_name=stored_name(table),
        head_name=stored_name(head),
        config=json.dumps(fields),
        verdict=verdict,
        tower=tower,
        classes=head_classes(read_config(fields)),
        splits=trace_splits(model, stored),
        held=held_tensors(model, stored),
        rope_types=_rope_types(model),
        weights={weight.name: weight.shape for weights in stored.values() for weight in weights},
        work=work,
        layer_memory=memory,
        outer_parameters=sum(model.state_dict()[name].numel() for name in model.outline.before | model.outline.after),
    )


def _check_classes(fields: dict[str, Any]) -> None:
    """`model_type` chooses the code, so it must be the code that the weights were saved from."""
    for name in fields.get("architectures") or ():
        if _OTHER_TASKS.search(name):
            raise ConfigError(f"{name} is not a causal language model. Choose one that is.")
        if fields.get("auto_map") and not hasattr(transformers, name):
            problem = f"{name} is the repository's own code, and only transformers' models are run"
            raise ConfigError(f"{problem}. Choose a copy of the model that was converted for transformers.")


def _max_positions(text: Any) -> int:
    """Many files that scale RoPE state the length from before."""
    stated = getattr(text, "max_position_embeddings", None) or 1 << 20
    rope = getattr(text, "rope_parameters", None) or {}
    rope = rope.get("full_attention") or rope
    if rope.get("rope_type") == "dynamic":
        return int(stated * rope["factor"])
    if rope.get("rope_type") == "yarn" and rope.get("factor"):
        return max(stated, int(rope["original_max_position_embeddings"] * rope["factor"]))
    return stated


def _rope_types(model: Any) -> frozenset[str]:
    found: set[str] = set()
    for module in model.modules():
        if kinds := getattr(module, "rope_type", None):
            found.update(kinds.values() if isinstance(kinds, dict) else [kinds])
    return frozenset(found)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def _own_random_state() -> contextlib.AbstractContextManager[None]:
    return torch.random.fork_rng(devices=[torch.cuda.current_device()] if torch.cuda.is_initialized() else [])


if __name__ == "__main__":
    result, refusal = map(Path, sys.argv[1:])
    try:
        result.write_bytes(encoded_trace(sys.stdin.read()))
    except ConfigError as error:
        refusal.write_text(str(error), encoding="utf-8")
