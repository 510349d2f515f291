"""Building this rank's chunks of a Megatron GPTModel from an Architecture."""

import math
from datetime import timedelta
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state as mpu
from megatron.core import tensor_parallel
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import ModuleSpec, TransformerConfig, TransformerLayer, TransformerLayerSubmodules
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch import Tensor, nn

from suite.config.layouts import stage_layers
from suite.config.sections import Layout
from suite.device.device import Device
from suite.engine import megatron_fixes
from suite.engine.attention import Attention
from suite.engine.experts import Mixture
from suite.engine.gradients import Lookup
from suite.engine.heads import OutputHead
from suite.engine.pointwise import RMSNorm, SwiGLU
from suite.engine.row import PackedRow
from suite.losses.loss import HeadSpec
from suite.models.architecture import Architecture, Head
from suite.models.traced import TracedArchitecture


def initialize(layout: Layout, timeout: timedelta) -> None:
    """Form Megatron's groups within this pool. They are global, so all its models share one layout."""
    megatron_fixes.install()
    mpu.initialize_model_parallel(
        **_sizes(layout), distributed_timeout_minutes=max(1, round(timeout.total_seconds() / 60))
    )
    tensor_parallel.model_parallel_cuda_manual_seed(0)


class Decoder(GPTModel):
    """A GPTModel that takes a packed row, and whose last stage returns a head's outputs instead of logits."""

    hosted = False  # whether `decoder` is a HostedLayers, not Megatron's block

    def forward(self, row: PackedRow, head_spec: HeadSpec) -> Tensor:
        hidden = self.embedding(row.tokens, None) if self.pre_process else None
        if hidden is not None and torch.is_grad_enabled() and not hidden.requires_grad:
            hidden.requires_grad_()  # with a frozen embedding, recomputed layers would otherwise get no backward
        hidden = self.decoder(hidden_states=hidden, attention_mask=None, packed_seq_params=row)
        if not self.post_process:
            return hidden
        tied = self.share_embeddings_and_output_weights
        return self.output_layer(
            hidden, self.shared_embedding_or_output_weight() if tied else self.output_layer.weight, row, head_spec
        )


def build_chunks(
    model: Architecture, head: Head, layout: Layout, dtype: torch.dtype, device: Device, vocab: int
) -> list[Decoder]:
    """The weights are left uninitialised. Softmaxes cover the first `vocab` tokens."""
    config = _config(model, layout, dtype)
    counts = stage_layers(layout, model.layers)
    chunks = []
    for virtual in range(layout.vpp):
        stage = virtual * layout.pp + mpu.get_pipeline_model_parallel_rank()
        own = range(sum(counts[:stage]), sum(counts[: stage + 1]))
        layers = [IdentityOp if isinstance(model, TracedArchitecture) else _layer(model) for _ in own]
        chunk = Decoder(
            config,
            TransformerBlockSubmodules(layers, layer_norm=RMSNorm),
            vocab_size=-(-model.vocab // layout.tp) * layout.tp,
            max_sequence_length=model.max_positions,
            pre_process=stage == 0,
            post_process=stage == len(counts) - 1,
            share_embeddings_and_output_weights=model.tied and head == "lm",
            position_embedding_type="none",  # Attention applies RoPE, at the row's explicit positions
            vp_stage=virtual if layout.vpp > 1 else None,
        )
        if chunk.pre_process:
            chunk.embedding.word_embeddings = Lookup(chunk.embedding.word_embeddings)
        if chunk.post_process:
            score = nn.Parameter(torch.empty(1, model.hidden, dtype=dtype))
            weight = {"lm": chunk.output_layer.weight, "score": score, "embedding": None}[head]
            chunk.output_layer = OutputHead(weight, vocab, device.head_chunk, config.sequence_parallel)
            if head == "lm":
                chunk.output_layer.transform_logits(model.logits, -(-model.vocab // layout.tp), dtype)
        if isinstance(model, TracedArchitecture):
            from suite.engine.hosted_chunk import HostedLayers  # transformers takes seconds to import

            chunk.hosted = True
            chunk.decoder = HostedLayers(model, own, config, device)
        for layer in chunk.decoder.layers:
            if model.experts:
                layer.mlp = Mixture(model, config, layer.layer_number - 1)
                layer.register_forward_pre_hook(_show_row_to_mixture, with_kwargs=True)
            elif layer.layer_number == model.layers and not config.sequence_parallel:
                _skip_unread_tokens(layer)
        chunks.append(chunk.to(device.handle))
    return chunks


def _show_row_to_mixture(layer: Any, _: Any, keywords: dict[str, Any]) -> None:
    layer.mlp.row = keywords["packed_seq_params"]


def _skip_unread_tokens(layer: Any) -> None:
    """The last layer's MLP matters only where the head reads."""

    def note(_: Any, __: Any, keywords: dict[str, Any]) -> None:
        row = keywords["packed_seq_params"]
        layer.read_tokens, layer.all_tokens = row.read_tokens, row.tokens.size(1)

    def narrow(_: Any, inputs: tuple[Tensor]) -> Tensor | None:
        return None if layer.read_tokens is None else inputs[0].index_select(0, layer.read_tokens)

    def widen(_: Any, __: Any, outputs: tuple[Tensor, None]) -> tuple[Tensor, None]:
        if layer.read_tokens is None:
            return outputs
        zeros = outputs[0].new_zeros(layer.all_tokens, *outputs[0].shape[1:])
        return zeros.index_copy_(0, layer.read_tokens, outputs[0]), None

    layer.register_forward_pre_hook(note, with_kwargs=True)
    layer.mlp.register_forward_pre_hook(narrow)
    layer.mlp.register_forward_hook(widen)


def _layer(model: Architecture) -> ModuleSpec:
    if model.experts:
        mlp = IdentityOp  # Megatron's versions build an MLP in different ways, so `build_chunks` puts the Mixture in
    else:
        linears = MLPSubmodules(
            linear_fc1=tensor_parallel.ColumnParallelLinear,
            activation_func=SwiGLU,
            linear_fc2=tensor_parallel.RowParallelLinear,
        )
        mlp = ModuleSpec(MLP, submodules=linears)
    submodules = TransformerLayerSubmodules(
        input_layernorm=RMSNorm,
        self_attention=ModuleSpec(Attention, params={"model": model}),
        self_attn_bda=get_bias_dropout_add,
        pre_mlp_layernorm=RMSNorm,
        mlp=mlp,
        mlp_bda=get_bias_dropout_add,
    )
    return ModuleSpec(TransformerLayer, submodules=submodules)


def _sizes(layout: Layout) -> dict[str, int | None]:
    return {
        "tensor_model_parallel_size": layout.tp,
        "pipeline_model_parallel_size": layout.pp,
        "virtual_pipeline_model_parallel_size": layout.vpp if layout.vpp > 1 else None,
        "context_parallel_size": layout.cp,
        "expert_model_parallel_size": layout.ep,
        "expert_tensor_parallel_size": 1,
    }


def _config(model: Architecture, layout: Layout, dtype: torch.dtype) -> TransformerConfig:
    settings: dict[str, Any] = _sizes(layout) | {
        "num_layers": model.layers,
        "hidden_size": model.hidden,
        "ffn_hidden_size": model.ffn,
        "num_attention_heads": model.heads,
        "num_query_groups": model.kv_heads,
        "kv_channels": model.head_dim,
        "normalization": "RMSNorm",
        "layernorm_epsilon": model.norm_eps,
        "qk_layernorm": model.qk_norm,
        "gated_linear_unit": True,
        "activation_func": F.silu,
        "use_te_activation_func": not model.experts,  # despite its name: the MLP takes the spec's activation
        "add_bias_linear": False,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "bf16": dtype == torch.bfloat16,
        "perform_initialization": False,
        "transformer_impl": "local",
        # Experts are whole on each rank, so tensor-parallel ranks must bring them different tokens.
        "sequence_parallel": layout.tp > 1 and (layout.sequence_parallel or model.experts > 0),
        "variable_seq_lengths": True,
        "batch_p2p_sync": False,  # a wait after each exchange between stages, which only old versions of torch need
        "moe_token_dispatcher_type": "alltoall",  # variable_seq_lengths needs it though it is never used
        "calculate_per_token_loss": True,  # with it, Megatron sums gradients and rescales nothing
    }
    if model.experts:
        settings |= {"num_moe_experts": model.experts, "moe_ffn_hidden_size": model.ffn}
    if layout.pp > 1:
        stages = [["decoder"] * count for count in stage_layers(layout, model.layers)]
        stages[0], stages[-1] = ["embedding", *stages[0]], [*stages[-1], "loss"]
        settings["pipeline_model_parallel_layout"] = stages
    if layout.vpp > 1:
        # At two stages both neighbours are one rank, and batched sends silently swap activations and gradients.
        settings |= {"overlap_p2p_comm": True, "batch_p2p_comm": False}
    if layout.recompute_granularity != "none":
        settings["recompute_granularity"] = layout.recompute_granularity
    if layout.recompute_granularity == "full":
        layers = layout.recompute_num_layers
        if layout.recompute_method == "uniform":  # 0.16 runs past the end of a chunk that it does not divide
            layers = math.gcd(layers, *stage_layers(layout, model.layers))
        settings |= {"recompute_method": layout.recompute_method, "recompute_num_layers": layers}
    return TransformerConfig(**settings)
