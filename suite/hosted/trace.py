"""The process that looks at a model through transformers, for those that must not import torch.

It reads a config.json's fields from its input, and writes a TracedArchitecture to the file that it is given.
"""

import json
import sys
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import nn

from suite.hosted.build import decoder_layers, meta_model, read_config
from suite.hosted.stored_names import stored_weights
from suite.models.traced import TracedArchitecture


def trace(fields: dict[str, Any]) -> TracedArchitecture:
    model = meta_model(read_config(fields), torch.float32)
    text, layers, stored = model.config.get_text_config(), decoder_layers(model), stored_weights(model)
    paths = {module: path for path, module in model.named_modules()}
    table, head = model.get_input_embeddings(), model.get_output_embeddings()

    def stored_name(module: nn.Module) -> str:
        return stored[f"{paths[module]}.weight"][0].name

    experts = [module for module in layers.modules() if hasattr(module, "is_transposed")]
    heads = text.num_attention_heads
    return TracedArchitecture(
        family=type(model).__name__.removesuffix("ForCausalLM"),
        vocab=table.num_embeddings,
        hidden=head.in_features,
        ffn=getattr(text, "moe_intermediate_size", None) or getattr(text, "intermediate_size", 0),
        layers=len(layers),
        heads=heads,
        kv_heads=getattr(text, "num_key_value_heads", None) or heads,
        head_dim=getattr(text, "head_dim", None) or text.hidden_size // heads,
        norm_eps=0.0,
        max_positions=getattr(text, "max_position_embeddings", 1 << 20),
        tied=head.weight is table.weight,
        rope_frequencies=(),
        windows=(None,) * len(layers),
        classifier=any(name.endswith("ForSequenceClassification") for name in fields.get("architectures") or ()),
        experts=len(experts[0].down_proj) if experts else 0,
        top_k=text.num_experts_per_tok if experts else 0,
        embedding_name=stored_name(table),
        head_name=stored_name(head),
        config=json.dumps(fields),
        weights={weight.name: weight.shape for weights in stored.values() for weight in weights},
        linears=[
            {
                stored_name(module).removesuffix(".weight"): (module.out_features, module.in_features)
                for module in layer.modules()
                if isinstance(module, nn.Linear)
            }
            for layer in layers
        ],
    )


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(msgspec.json.encode(trace(json.load(sys.stdin))))
