"""Finding what a model's blocks need kept between tokens, by watching one short forward pass on meta."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from suite.hosted.build import decoder_layers, meta_model
from suite.hosted.check import random_model, shallow_copy
from suite.hosted.compare import loaded_stage, sample_groups, sequences
from suite.hosted.context import AttentionSpec, UnsupportedBlock
from suite.hosted.expert_block import is_experts
from suite.hosted.lone_sequence import LoneSequence, use_own_attention
from suite.hosted.shrink import shrink
from suite.hosted.stage import Stage
from suite.models.cache_shape import CachedLayer, CacheShape
from suite.models.verdict import Verdict

_META = torch.device("meta")
_TOLERANCE = 1e-4


@torch.no_grad()
def cache_shape(config: Any, verdict: Verdict) -> CacheShape:
    why_not_paged = "the model's attention is its own"
    if verdict.packed:
        try:
            return _paged_shape(config, verdict)
        except UnsupportedBlock as error:
            why_not_paged = str(error)
    return CacheShape(why_not_paged=why_not_paged, own_cache_problem=_own_cache_problem(config, verdict))


def _paged_shape(config: Any, verdict: Verdict) -> CacheShape:
    model = meta_model(config, torch.float32)
    hidden = torch.empty(1, 2, model.get_input_embeddings().embedding_dim, device=_META)
    stage = Stage(model, range(len(decoder_layers(model))), _META, verdict)
    for experts in filter(is_experts, stage.modules()):
        experts.forward = lambda x, *_, **__: x  # hundreds of products per layer take seconds, even on meta
    probe = _Probe(tokens=hidden.size(1))
    try:
        stage(probe, hidden)
    except (RuntimeError, NotImplementedError) as error:
        raise UnsupportedBlock("the size of its cache cannot be found without its weights") from error
    return probe.shape


class _Probe:
    def __init__(self, tokens: int) -> None:
        self.positions = torch.arange(tokens, device=_META)[None]
        self.tokens = torch.zeros_like(self.positions)
        self.sequence_lengths = np.array([tokens])
        self.routing: Any = None
        self.shape = CacheShape()

    def attend(self, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys, values = (spec.latent.keys, spec.latent.values) if spec.latent else (k, v)
        layer = CachedLayer(
            heads=q.size(1),
            kv_heads=keys.size(1),
            key_dim=keys.size(2),
            value_dim=values.size(2),
            window=spec.window,
            latent=spec.latent is not None,
        )
        self.shape = replace(self.shape, layers=(*self.shape.layers, layer))
        return q.new_zeros(len(q), q.size(1), v.size(2))

    def convolve(self, layer: int, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        self.shape = replace(self.shape, tail_values=self.shape.tail_values + weight[:, 1:].numel())
        return x

    def scan(self, layer: int, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
        self.shape = replace(self.shape, state_values=self.shape.state_values + v[0].numel() * k.size(2))
        return v

    def mix(self, layer: int, mixer: nn.Module, run: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        raise UnsupportedBlock(f"the paged cache keeps no state for {type(mixer).__name__}")


def _own_cache_problem(config: Any, verdict: Verdict) -> str | None:
    """Decode a shrunken copy through its own cache, and compare that with one pass over the whole sequence."""
    reference = shallow_copy(random_model(shrink(config)))
    stage = loaded_stage(reference, range(len(decoder_layers(reference))), replace(verdict, untrained=()))
    use_own_attention(stage)
    table = reference.get_input_embeddings().weight
    tokens, _ = [*sequences(sample_groups())][-1]
    length = tokens.size(1)
    expected = LoneSequence(stage, table, length, cached=False).feed(tokens)
    try:
        sequence = LoneSequence(stage, table, length, cached=True)
        parts = tokens.split([3, *[1] * (length - 3)], dim=1)
        decoded = torch.cat([sequence.feed(part) for part in parts])
        gap = (decoded - expected).abs().max() / expected.abs().max()
    except Exception as error:  # a model's code raises all kinds
        return f"its code fails on transformers' cache ({type(error).__name__})"
    return None if gap < _TOLERANCE else "transformers' cache changes its logits"
