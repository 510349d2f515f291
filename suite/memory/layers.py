"""One rank's share of a layer. Weights are counted in parameters, and activations in bytes for each token."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from suite.config.sections import Layout
from suite.models.architecture import Architecture
from suite.models.layer_costs import LayerMemory, LayerWork, ScanShape, TokenBytes
from suite.models.traced import TracedArchitecture

_PLAIN_CHUNK = 64  # of the delta rule without fla-core


class LayerShare(NamedTuple):
    dense: float
    experts: float
    stream: float  # one hidden state between the tensor-parallel blocks
    kept: float  # for backward
    forward: float  # the most that a pass without gradients holds
    backward: float  # the most that backward holds beyond what was kept
    gradient: float  # the parameters whose gradients autograd holds at once
    only_where_read: float = 0  # of `kept`: the last layer needs it only for the tokens that the head reads


@dataclass(frozen=True)
class Running:
    """How a rank runs its layers."""

    width: int  # bytes per weight and activation
    gpu: bool
    layout: Layout
    frozen_experts: bool
    shared: bool  # rows share prefixes
    longest: int  # sequence
    last_scored: float  # on the last stage, the share of the tokens that the head reads; elsewhere 1


def layer_shares(model: Architecture, layers: Iterable[int], running: Running) -> dict[int, LayerShare]:
    """By the layers' numbers."""
    if not isinstance(model, TracedArchitecture):
        return dict.fromkeys(layers, _hand_written(model, running))
    of_kind = functools.cache(functools.partial(_traced, model, running))
    return {layer: of_kind(model.layer_work[layer], model.layer_memory[layer]) for layer in layers}


def _hand_written(model: Architecture, running: Running) -> LayerShare:
    layout, width = running.layout, running.width
    stream = width * model.hidden / _sequence_ranks(model, layout)
    queries = width * model.head_dim * model.heads / layout.tp
    keys = width * model.head_dim * max(1, model.kv_heads / layout.tp)
    inner = width * model.ffn / layout.tp  # experts are not split, but tensor parallelism splits their tokens
    experts = 3 * model.experts * model.ffn * model.hidden / layout.ep

    # The kernel's inputs and output, and what the norms of queries and keys read.
    attention = (1 + model.qk_norm) * (queries + 2 * keys) + queries + _attention_copies(running, queries, keys)
    if model.experts:  # routing is taken to be even
        routed = model.top_k * stream
        # Each row's input, gate and up; and the router's logits and each row's indices and weight.
        mlp = routed * (not running.frozen_experts) + model.top_k * 2 * inner
        mlp += (4 * model.experts + 44 * model.top_k) / layout.tp
        forward = max(2 * routed + model.top_k * 3 * inner, _on_the_way(model, layout, stream))
        backward = routed + model.top_k * 4 * inner
        gradient = 0 if layout.ep > 1 else 2 * experts / 3  # the grouped kernel's result, for gates and ups
    else:
        mlp = forward = 3 * inner  # gate, up and their product
        backward = 4 * inner
        gradient = 2 * model.ffn * model.hidden / layout.tp
        if not layout.sequence_parallel and running.last_scored < 0.9:  # the last MLP copies the scored tokens
            forward = max(forward, running.last_scored * (stream + forward))
    return LayerShare(
        dense=sum(map(math.prod, model.projections(0).values())) / layout.tp + (2 + model.experts) * model.hidden,
        experts=experts,
        stream=stream,
        kept=4 * stream + attention + mlp,
        # Four hidden states stay alive in a block: the stage's input, the layer's, the residual and the norm's output.
        forward=4 * stream + max(forward, 4 * queries + 4 * keys),
        backward=stream + backward,
        gradient=gradient,
        only_where_read=0 if layout.sequence_parallel or model.experts else mlp,
    )


def _traced(model: TracedArchitecture, running: Running, work: LayerWork, memory: LayerMemory) -> LayerShare:
    """The trace is of one sequence on one GPU. What else a layout, a row or a CPU holds is added here."""
    layout, width = running.layout, running.width
    ranks = _sequence_ranks(model, layout)
    stream = width * memory.stream / ranks

    def own(traced: TokenBytes) -> float:
        return width / 2 * (traced.split / layout.tp + traced.between / ranks + traced.per_key * running.longest)

    kept, forward, backward = own(memory.kept), own(memory.forward), own(memory.backward)
    for attention in work.attention if model.verdict.packed else ():
        head = width * max(attention.key_dim, attention.value_dim)
        queries, keys = head * attention.heads / layout.tp, head * max(1, attention.kv_heads / layout.tp)
        # With more ranks than units, each rank holds a whole one, before its norm and after.
        units = sum(
            part.width * max(0, 1 / part.count - 1 / layout.tp) for part in model.splits.parts if part.shareable
        )
        kept += _attention_copies(running, queries, keys) + 2 * width * units
    if not (running.gpu and width == 2):
        kept += sum(map(_plain_scan, work.scans)) / layout.tp
        forward += sum(_plain_scan_forward(scan, running.longest) for scan in work.scans) / layout.tp
    if memory.expert_weights:
        routed = model.top_k * stream
        if layout.ep > 1:
            forward = max(forward, _on_the_way(model, layout, stream) + 2 * stream)
        kept -= running.frozen_experts * (routed + model.top_k * width * model.ffn / ranks)
    elif ranks > 1:  # a block takes and gives all the tokens
        forward += 2 * width * memory.stream
        backward += 2 * width * memory.stream
    elif layout.tp > 1:  # a block's output, and its sum over the ranks
        forward += stream
    experts = memory.expert_weights / layout.ep
    return LayerShare(
        dense=memory.split_weights / layout.tp + memory.whole_weights,
        experts=experts,
        stream=stream,
        kept=kept,
        forward=2 * stream + forward,  # the stage's input, and the layer's
        backward=backward,
        gradient=experts,  # the other weights' go straight into DDP's buffers
    )


def _on_the_way(model: Architecture, layout: Layout, stream: float) -> float:
    """The most that dispatching a token to its experts holds: see device/dispatch.py."""
    if layout.ep < model.top_k:  # its rows, and every rank's tokens
        return (model.top_k + layout.ep + 1) * stream
    return 3 * model.top_k * stream  # a row exists as sent, as received and as sorted


def _sequence_ranks(model: Architecture, layout: Layout) -> int:
    return layout.tp if layout.sequence_parallel or model.experts else 1


def _attention_copies(running: Running, queries: float, keys: float) -> float:
    """The CPU's kernel and context parallelism each copy the output. Branches copy their prefix's keys and values."""
    outputs = (not running.gpu) + (running.layout.cp > 1)
    keeps_prefixes = running.shared and running.layout.recompute_granularity != "selective"
    return outputs * queries + 4 * keys * keeps_prefixes


def _plain_scan(scan: ScanShape) -> float:
    """Without fla-core, autograd keeps each chunk's state, matrices and vectors, in float32."""
    state = scan.key_dim * scan.value_dim / _PLAIN_CHUNK
    return 4 * scan.heads * (state + 7 * _PLAIN_CHUNK + 6 * scan.key_dim + 5 * scan.value_dim)


def _plain_scan_forward(scan: ScanShape, longest: int) -> float:
    """Its inputs in float32, as they come and by rounds; and the matrices of one chunk of every sequence."""
    matrices = 3 * _PLAIN_CHUNK * min(1, _PLAIN_CHUNK / longest)
    return 4 * scan.heads * (4 * scan.key_dim + 2 * scan.value_dim + matrices)
