"""Which rectangle of which Hugging Face weight each of a chunk's parameters holds."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

from megatron.core import parallel_state as mpu
from torch import Tensor

from suite.engine.decoder import Decoder
from suite.engine.row import share
from suite.models.architecture import FINAL_NORM, SCORE_HEAD, Architecture, Head, Shapes
from suite.weights.adapters import adapter_names
from suite.weights.pieces import Piece, matrix_shape

Split = Literal["rows", "columns", "none"]


def linear_layers(chunk: Decoder, model: Architecture) -> Iterator[tuple[Any, list[str], Split]]:
    """Each of Megatron's linear layers, the Hugging Face modules that it fuses, and how it is split."""
    for layer in chunk.decoder.layers:
        attention, mlp = (f"model.layers.{layer.layer_number - 1}.{block}" for block in ("self_attn", "mlp"))
        yield layer.self_attention.linear_qkv, [f"{attention}.{part}_proj" for part in "qkv"], "rows"
        yield layer.self_attention.linear_proj, [f"{attention}.o_proj"], "columns"
        if not model.experts:
            yield layer.mlp.linear_fc1, [f"{mlp}.gate_proj", f"{mlp}.up_proj"], "rows"
            yield layer.mlp.linear_fc2, [f"{mlp}.down_proj"], "columns"


def chunk_pieces(chunk: Decoder, model: Architecture, head: Head, shapes: Shapes) -> Iterator[Piece]:
    if chunk.pre_process:
        yield _vocabulary(model.embedding_name, chunk.embedding.word_embeddings.weight, model)
    if chunk.hosted:
        yield from chunk.decoder.pieces()
    else:
        yield from _block_pieces(chunk, model, shapes)
    if chunk.post_process:
        weight = chunk.output_layer.weight
        if head == "score":
            yield from _stacked(weight, [SCORE_HEAD], shapes)
        elif weight is not None:
            yield _vocabulary(model.output_name, weight, model, duplicate=model.tied)
        if head == "lm" and model.logits.bias_name:
            yield _vocabulary(model.logits.bias_name, chunk.output_layer.bias, model)


def _block_pieces(chunk: Decoder, model: Architecture, shapes: Shapes) -> Iterator[Piece]:
    for layer in chunk.decoder.layers:
        yield from _layer_pieces(layer, model, shapes)
    for linear, modules, split in linear_layers(chunk, model):
        yield from _stacked(linear.weight, [f"{module}.weight" for module in modules], shapes, split)
        if linear.bias is not None:
            yield from _stacked(linear.bias, [f"{module}.bias" for module in modules], shapes, split)
        if lora := getattr(linear, "lora", None):
            for module, down, up in zip(lora.modules_adapted, lora.down, lora.up, strict=True):
                down_name, up_name = adapter_names(module)
                yield from _stacked(down, [down_name], shapes, "none" if split == "rows" else split)
                yield from _stacked(up, [up_name], shapes, split if split == "rows" else "none")
    if chunk.post_process:
        yield from _stacked(chunk.decoder.final_layernorm.weight, [FINAL_NORM], shapes)


def _layer_pieces(layer: Any, model: Architecture, shapes: Shapes) -> Iterator[Piece]:
    number = layer.layer_number - 1
    norms = {"input_layernorm": layer.input_layernorm, "post_attention_layernorm": layer.pre_mlp_layernorm}
    if model.qk_norm:
        norms |= {
            "self_attn.q_norm": layer.self_attention.q_layernorm,
            "self_attn.k_norm": layer.self_attention.k_layernorm,
        }
    for name, norm in norms.items():
        yield from _stacked(norm.weight, [f"model.layers.{number}.{name}.weight"], shapes)
    if model.experts:
        yield from _stacked(layer.mlp.router.weight, [model.router_name(number)], shapes)
        experts = layer.mlp.experts
        names = [model.expert_names(number, expert) for expert in experts.numbers]
        yield from _stacked(experts.gate_up, [name for three in names for name in three[:2]], shapes, expert=True)
        yield from _stacked(experts.down, [three[2] for three in names], shapes, expert=True)


def _stacked(
    parameter: Tensor, names: Sequence[str], shapes: Shapes, split: Split = "none", expert: bool = False
) -> Iterator[Piece]:
    """A parameter that holds this rank's share of each named weight, one after another."""
    tp, start = mpu.get_tensor_model_parallel_group(), 0
    duplicate = split == "none" and not expert and tp.rank() > 0
    replica = mpu.get_expert_data_parallel_rank() if expert else _replica()
    for name in names:
        height, width = matrix_shape(shapes[name])
        rows = share(height, tp) if split == "rows" else range(height)
        columns = share(width, tp) if split == "columns" else range(width)
        yield Piece(name, rows, columns, parameter, start, duplicate, replica)
        start += len(rows) * len(columns)
    assert start == parameter.numel(), names


def _vocabulary(name: str, parameter: Tensor, model: Architecture, duplicate: bool = False) -> Piece:
    """The rows that pad the vocabulary belong to no piece, so they are never saved or sent."""
    first = mpu.get_tensor_model_parallel_rank() * len(parameter)
    rows = range(first, min(first + len(parameter), model.vocab))
    return Piece(name, rows, range(parameter[0].numel()), parameter, 0, duplicate, _replica())


def _replica() -> int:
    return mpu.get_data_parallel_rank(with_context_parallel=True)
