"""Decoding one sequence on a model's own attention and recurrent blocks, with transformers' cache or with none."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import DynamicCache

from suite.device import delta_rule
from suite.device.device import Device
from suite.hosted.context import AttentionSpec, UnsupportedBlock
from suite.hosted.stage import Stage


def use_own_attention(stage: Stage) -> None:
    """The experts and routers of a packed model stay the suite's, so adapters and routing replay still work."""
    if stage.verdict.packed:
        config = stage.model.config.get_text_config()
        config._attn_implementation_internal = "sdpa" if stage.model._supports_sdpa else "eager"


class LoneSequence:
    """The context too. Its stage has all the layers, and has been through `use_own_attention`."""

    def __init__(self, stage: Stage, table: Tensor, longest: int, cached: bool) -> None:
        """`longest` is the length that the sequence may reach."""
        self._stage = stage
        self._table = table
        self._keywords: dict[str, Any] = {"use_cache": cached}
        if cached:
            is_mamba = "cache_params" in inspect.signature(stage.model.forward).parameters
            cache = DynamicCache(config=stage.model.config.get_text_config(decoder=True))
            self._keywords["cache_params" if is_mamba else "past_key_values"] = cache
        self._cached = cached
        self._history = self.tokens = self.positions = table.new_zeros(1, 0, dtype=torch.long)
        self.sequence_lengths = np.array([longest])
        self.routing: Any = None

    def feed(self, tokens: Tensor) -> Tensor:
        """From the next [1, tokens] to what the head reads of them, as [tokens, hidden]."""
        self._history = torch.cat([self._history, tokens], dim=1)
        self.tokens = tokens if self._cached else self._history
        hidden = self._stage(self, F.embedding(self.tokens, self._table), **self._keywords)
        return hidden[0, -tokens.size(1) :]

    def attend(self, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        raise UnsupportedBlock("the model was to use its own attention")

    def convolve(self, layer: int, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.conv1d(F.pad(x.T, (weight.size(1) - 1, 0)), weight[:, None], bias, groups=len(weight)).T

    def scan(self, layer: int, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
        runs = delta_rule.Runs.of([len(q)], Device(q.device, gpu=q.is_cuda))
        return delta_rule.scan(q, k, v, decay, beta, None, runs)[0]

    def mix(self, layer: int, mixer: nn.Module, run: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        return run(hidden)
