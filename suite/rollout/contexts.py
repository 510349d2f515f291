"""How the sampler answers the blocks of a hosted model: for whole prompts, and then for one token of each row.

Both number the blocks in the order of their calls, which is the same in every forward pass.
"""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from suite.device import decoding, delta_rule
from suite.device.device import Device
from suite.hosted.context import AttentionSpec, UnsupportedBlock
from suite.hosted.packed import PackedContext
from suite.rollout.kv_cache import Cache
from suite.rollout.prompts import Prompts


class PrefillContext(PackedContext):
    """The trainer's computation of some prompts. It gives each completion a row of the cache, and fills it."""

    def __init__(self, cache: Cache, prompts: Prompts, device: Device, two_way: bool = False) -> None:
        super().__init__(prompts.batch, device, two_way=two_way)
        self.sequence_lengths = prompts.longest.repeat(prompts.sizes)  # their true lengths are not known yet
        self._cache, self._prompts, self._device = cache, prompts, device
        self._store = prompts.claim(cache)
        self._row_segments = device.put(prompts.row_segments)
        self._attentions = itertools.count()
        self._states = itertools.count()

    def attend(self, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if spec.latent:
            self._store(next(self._attentions), spec.latent.keys, None)
        else:
            self._store(next(self._attentions), k, v)
        return super().attend(spec, q, k, v)

    def convolve(self, layer: int, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        self._fork(self.tree.last_inputs(x, weight.size(1) - 1))
        return super().convolve(layer, x, weight, bias)

    def scan(self, layer: int, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
        out, states = self.tree.scan(q, k, v, decay, beta)
        self._fork(self.tree.last_states(states))
        return out

    def _fork(self, states: Tensor) -> None:
        self._cache.add_states(next(self._states), states.index_select(0, self._row_segments))


class ExtendingContext(PrefillContext):
    """The same for prompts whose start was read in an earlier turn. Each is one segment, which follows its history."""

    def __init__(self, cache: Cache, prompts: Prompts, device: Device, two_way: bool = False) -> None:
        super().__init__(cache, prompts, device, two_way)
        self.positions = device.put(prompts.positions)[None]
        self.segments = prompts.segments(device)

    def attend(self, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        number, latent = next(self._attentions), spec.latent
        if not latent:
            k, v = self._prompts.with_histories(number, k, v)
            self._store(number, k, v)
            return PackedContext.attend(self, spec, q, k, v)
        (keys,) = self._prompts.with_histories(number, latent.keys)
        self._store(number, keys, None)
        values = keys[..., : latent.values.size(-1)]
        return latent.output(PackedContext.attend(self, spec, latent.queries(q), keys, values))

    def convolve(self, layer: int, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        number, reach, sizes = next(self._states), weight.size(1) - 1, self._prompts.sizes
        pairs = zip(self._prompts.histories, x.split(sizes.tolist()), strict=True)
        inputs = [torch.cat([history.states[number], own]) for history, own in pairs]
        self._cache.add_states(number, torch.stack([each[-reach:] for each in inputs])[self._row_segments])
        out = F.conv1d(torch.cat(inputs).T[None].to(weight.dtype), weight[:, None], bias, groups=len(weight))
        own_places = np.arange(len(x)) + reach * np.arange(len(sizes)).repeat(sizes)
        return out[0].T[self._device.put(own_places)].to(x.dtype)

    def scan(self, layer: int, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
        number = next(self._states)
        starts = torch.stack([history.states[number] for history in self._prompts.histories])
        runs = delta_rule.Runs.of(self._prompts.sizes.tolist(), self._device)
        out, states = delta_rule.scan(q, k, v, decay, beta, starts, runs)
        self._cache.add_states(number, states[self._row_segments])
        return out


class DecodingContext:
    """One more token of each row of the cache. They lie side by side, as if they were one sequence."""

    def __init__(self, cache: Cache, tokens: Tensor) -> None:
        self.tokens = tokens[None]
        self.positions = cache.advance()[None]
        self.sequence_lengths = cache.longest
        self.routing: Any = None
        self._cache = cache
        self._attentions = itertools.count()
        self._states = itertools.count()

    def attend(self, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        number, latent = next(self._attentions), spec.latent
        options = spec.scale, spec.softcap, spec.sinks
        if latent:
            return latent.output(self._cache.attend(number, latent.queries(q), latent.keys, None, *options))
        return self._cache.attend(number, q, k, v, *options)

    def convolve(self, layer: int, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return decoding.convolve_token(x, self._cache.states[next(self._states)], weight.T, bias)

    def scan(self, layer: int, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
        return delta_rule.step(q, k, v, decay, beta, self._cache.states[next(self._states)])

    def mix(self, layer: int, mixer: nn.Module, run: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        raise UnsupportedBlock(f"the paged cache keeps no state for {type(mixer).__name__}")
