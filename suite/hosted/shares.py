"""Finding the blocks of a layer that tensor parallelism can split, and the units that each is split by.

A block ends in one linear layer, whose columns are split. Before it, each rank computes its own units.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from suite.hosted.build import decoder_layers
from suite.hosted.expert_block import is_experts
from suite.hosted.recurrent_block import is_delta_net
from suite.hosted.stored_names import StoredWeight
from suite.models.splits import Part, Splits


@dataclass(frozen=True)
class Block:
    module: Any
    output: str  # the name of its last linear layer
    rows: dict[str, list[Part]]  # by the name of a child or of a parameter
    whole: tuple[str, ...]  # children that all ranks hold, and apply to their own units
    sizes: tuple[str, ...]  # attributes that count units or their widths
    wide_norms: dict[str, Part] = field(default_factory=dict)  # they span all heads

    def split_names(self) -> Iterator[str]:
        """Of its parameters."""
        yield f"{self.output}.weight"
        yield from (name for name, _ in self.module.named_parameters() if name.split(".")[0] in self.rows)


def blocks_of(module: nn.Module) -> Iterator[Block]:
    """Those in a layer, whose every parameter is accounted for."""
    for child in module.children():
        if is_experts(child):
            continue
        block = _attention(child) or _delta_net(child) or _gated_mlp(child)
        if block is None:
            yield from blocks_of(child)
            continue
        known = {block.output, *block.rows, *block.whole}
        if all(name.split(".")[0] in known for name, _ in child.named_parameters()):
            yield block


def trace_splits(model: Any, stored: dict[str, list[StoredWeight]]) -> Splits:
    """Of a whole meta model."""
    paths = {module: path for path, module in model.named_modules()}
    parts: list[Part] = []
    weights: list[str] = []
    unsplit = None
    for layer in decoder_layers(model):
        blocks = list(blocks_of(layer))
        for block in blocks:
            parts += [part for row_parts in block.rows.values() for part in row_parts]
            names = (f"{paths[block.module]}.{name}" for name in block.split_names())
            weights += [weight.name for name in names for weight in stored[name]]
        for child in layer.children():
            has_matrix = any(parameter.dim() > 1 for parameter in child.parameters())
            has_experts = any(map(is_experts, child.modules()))
            if has_matrix and not has_experts and all(block.module is not child for block in blocks):
                unsplit = unsplit or type(child).__name__
    return Splits(tuple(dict.fromkeys(parts)), frozenset(weights), unsplit)


def _outputs(module: nn.Module) -> dict[str, int]:
    """Of its plain linear layers. A subclass may compute anything."""
    return {name: child.out_features for name, child in module.named_children() if type(child) is nn.Linear}


def _attention(module: Any) -> Block | None:
    outputs = _outputs(module)
    key_dim = getattr(module, "head_dim", None)
    value_dim = getattr(module, "v_head_dim", key_dim)
    if "o_proj" not in outputs or not value_dim or not outputs.keys() & {"q_proj", "q_b_proj", "qkv_proj"}:
        return None
    heads = module.o_proj.in_features // value_dim

    def by_heads(width: int) -> Part:
        return Part("attention heads", heads, width, exchanged=True)

    def by_key_heads(width: int, dim: int | None) -> Part:
        return Part("key-value heads", width // (dim or value_dim), width, shareable=True)

    rows = {"sinks": [by_heads(heads)]} if isinstance(getattr(module, "sinks", None), nn.Parameter) else {}
    for name, width in outputs.items():
        if name in ("q_proj", "q_b_proj", "kv_b_proj", "gate_proj", "g_proj"):
            rows[name] = [by_heads(width)]
        elif name in ("k_proj", "v_proj"):
            rows[name] = [by_key_heads(width, key_dim if name == "k_proj" else value_dim)]
        elif name in ("q_a_proj", "kv_a_proj_with_mqa"):
            rows[name] = [Part("attention latents", 1, width, shareable=True)]
        elif name == "qkv_proj":
            keys = by_key_heads((width - heads * value_dim) // 2, key_dim)
            rows[name] = [by_heads(heads * value_dim), keys, keys]

    wide_norms = {}
    for norm, linear in (("q_norm", "q_proj"), ("k_norm", "k_proj")):
        weight = getattr(getattr(module, norm, None), "weight", None)
        if weight is not None and linear in rows and weight.shape == (outputs[linear],) != (key_dim,):
            wide_norms[norm] = rows[linear][0]
    norms = ("q_norm", "k_norm", "v_norm", "q_a_layernorm", "kv_a_layernorm")
    sizes = ("num_heads", "num_attention_heads", "num_key_value_heads")
    return Block(module, "o_proj", rows, norms, sizes, wide_norms)


def _delta_net(module: Any) -> Block | None:
    outputs = _outputs(module)
    sizes = ("num_k_heads", "num_v_heads", "key_dim", "value_dim", "conv_dim")
    if "out_proj" not in outputs or not all(hasattr(module, name) for name in sizes) or not is_delta_net(module):
        return None

    def by_key_heads(width: int) -> Part:
        return Part("linear-attention key heads", module.num_k_heads, width)

    def by_value_heads(width: int) -> Part:
        return Part("linear-attention value heads", module.num_v_heads, width, exchanged=True)

    channels = [by_key_heads(module.key_dim), by_key_heads(module.key_dim), by_value_heads(module.value_dim)]
    rows = {"conv1d": channels} | {name: [by_value_heads(module.num_v_heads)] for name in ("A_log", "dt_bias")}
    for name, width in outputs.items():
        if name == "in_proj_qkv":
            rows[name] = channels
        elif name in ("in_proj_z", "in_proj_b", "in_proj_a"):
            rows[name] = [by_value_heads(width)]
        elif name in ("in_proj_qkvz", "in_proj_ba"):  # all that belongs to one key head lies together
            rows[name] = [by_key_heads(width)]
    return Block(module, "out_proj", rows, ("norm",), sizes)


def _gated_mlp(module: Any) -> Block | None:
    outputs = _outputs(module)
    if "down_proj" not in outputs:
        return None
    units = Part("MLP units", module.down_proj.in_features, module.down_proj.in_features)
    fused = {"gate_proj": [units], "up_proj": [units], "gate_up_proj": [units, units]}
    rows = {name: parts for name, parts in fused.items() if name in outputs}
    return Block(module, "down_proj", rows, ("act_fn",), ("intermediate_size",))
