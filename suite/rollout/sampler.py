"""The built-in sampler: prefill each prompt once, then decode all its completions."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from suite.config.sections import SamplingSettings
from suite.data.batch import Array, Branch, Group
from suite.data.microbatch import lay_out
from suite.rollout.cache import Cache, cached_tokens, elements_per_token
from suite.rollout.network import Network
from suite.runtime import heartbeat, kernels
from suite.runtime.messages import Completion, Generate, Request, Sampled

_PREFILL_TOKENS = 16_384


class Sampler:
    def __init__(self, network: Network, settings: SamplingSettings, stop_tokens: Sequence[int], seed: int) -> None:
        self.network, self._settings, self._stop_tokens, self._seed = (network, settings, list(stop_tokens), seed)
        self._memory: Tensor | None = None

    def drop_cache(self) -> None:
        self._memory = None

    @torch.no_grad()
    def generate(self, command: Generate) -> list[Sampled]:
        """One result per request."""
        return [sampled for wave in self._waves(command.requests) for sampled in self._sample(wave)]

    def _waves(self, requests: list[Request]) -> Iterator[list[Request]]:
        """As many requests at a time as fit the cache, and at least one."""
        wave: list[Request] = []
        room = self._settings.max_cache_tokens or self._tokens_that_fit()
        for request in requests:
            if wave and cached_tokens(*self._shape([*wave, request])) > room:
                yield wave
                wave = []
            wave.append(request)
        if wave:
            yield wave

    def _tokens_that_fit(self) -> int:
        """In half the free memory, the cache's own included. Prefill and the logits need some of the rest."""
        network, held = self.network, 0 if self._memory is None else self._memory.nbytes
        return (
            (network.device.free_memory() + held) // 2 // (elements_per_token(network.model) * network.dtype.itemsize)
        )

    def _shape(self, wave: list[Request]) -> tuple[list[int], list[int], int]:
        lengths, samples = ([len(request.prompt) for request in wave], [len(request.seeds) for request in wave])
        return lengths, samples, self._settings.max_completion_length

    def _new_cache(self, wave: list[Request]) -> Cache:
        network = self.network
        size = cached_tokens(*self._shape(wave)) * elements_per_token(network.model)
        if self._memory is None or len(self._memory) < size:
            self.drop_cache()  # first, so that the old and the new never exist together
            self._memory = torch.empty(size, dtype=network.dtype, device=network.device.handle)
        return Cache(self._memory, network.model, network.device, *self._shape(wave))

    def _sample(self, wave: list[Request]) -> Iterator[Sampled]:
        cache = self._new_cache(wave)
        hidden, prompt_experts = self._prefill(wave, cache)
        owners = np.repeat(np.arange(len(wave)), [len(request.seeds) for request in wave])
        logits = self.network.logits(hidden)[self.network.device.put(owners)]
        # A sample's random numbers depend on the seed, the stream and its index, never on its batch or replica.
        limit = self._settings.max_completion_length
        seeds = [[self._seed, *seed] for request in wave for seed in request.seeds]
        completions = iter(self._decode(logits, np.stack([np.random.RandomState(s).rand(limit) for s in seeds]), cache))
        for request, experts in zip(wave, prompt_experts, strict=True):
            yield Sampled(request.key, [next(completions) for _ in request.seeds], experts)

    def _prefill(self, wave: list[Request], cache: Cache) -> tuple[Tensor, list[Array | None]]:
        """Each prompt's last hidden state and routing."""
        count = max(1, _PREFILL_TOKENS // max(len(request.prompt) for request in wave))
        parts = [self._prefill_part(wave[first : first + count], first, cache) for first in range(0, len(wave), count)]
        return torch.cat([hidden for hidden, _ in parts]), [experts for _, routing in parts for experts in routing]

    def _prefill_part(self, requests: list[Request], first: int, cache: Cache) -> tuple[Tensor, list[Array | None]]:
        heartbeat.beat()
        network, put = self.network, self.network.device.put
        nothing = np.zeros(0, np.int32)
        batch = lay_out([Group(nothing, [Branch(request.prompt, nothing)]) for request in requests], "last")
        segments, positions = kernels.Segments.of(batch, network.device), put(batch.positions)
        prompts = put(first + np.repeat(np.arange(len(requests)), segments.query_lengths))

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            cache.store_prompts(layer, prompts, positions, k, v)
            return kernels.attention(q, k, v, segments, network.model.windows[layer])

        hidden, experts = network.hidden(put(batch.tokens), positions, attend)
        if experts is None or not self._settings.moe_routing_replay:
            return hidden[put(batch.reads)], [None] * len(requests)
        return hidden[put(batch.reads)], list(np.split(experts.cpu().numpy(), batch.query_bounds[1:-1]))

    def _decode(self, logits: Tensor, uniforms: Array, cache: Cache) -> list[Completion]:
        network, put, model = self.network, self.network.device.put, self.network.model
        samples, limit = uniforms.shape
        tokens, logprobs = np.zeros((samples, limit), np.int32), np.zeros((samples, limit), np.float32)
        replay = model.experts and self._settings.moe_routing_replay
        routing = np.zeros((samples, limit, model.layers, model.top_k), np.int16) if replay else None
        lengths, running = np.zeros(samples, np.int64), np.arange(samples)
        for place in range(limit):
            heartbeat.beat()
            drawn = self._draw(logits, put(uniforms[running, place])).cpu().numpy()
            if np.isnan(drawn).any():
                raise FloatingPointError("the sampler's probabilities are not finite: the weights have diverged")
            tokens[running, place], logprobs[running, place] = drawn
            lengths[running] += 1
            finished = np.isin(tokens[running, place], self._stop_tokens)
            if finished.all() or place == limit - 1:
                break
            if finished.any():
                running = running[cache.retire(finished)]
            hidden, experts = network.hidden(
                put(tokens[running, place].astype(np.int64)), cache.advance(), cache.attend
            )
            logits = network.logits(hidden)
            if routing is not None and experts is not None:
                routing[running, place] = experts.cpu().numpy()
        return [
            Completion(
                tokens=tokens[row, :length],
                logprobs=logprobs[row, :length],
                truncated=int(tokens[row, length - 1]) not in self._stop_tokens,
                experts=None if routing is None else routing[row, : length - 1],
            )
            for row, length in enumerate(lengths)
        ]

    def _draw(self, logits: Tensor, uniforms: Tensor) -> Tensor:
        """[2, rows]: a token per row, and its log-probability under the full softmax, as the trainer scores it."""
        settings = self._settings
        logprobs = logits.div_(settings.temperature).log_softmax(-1)
        weights = logprobs.exp()
        if settings.truncates:
            weights = _most_likely(weights, settings.top_k, settings.top_p)
        cumulative = weights.cumsum(-1, dtype=torch.float64)  # float32 would lose the rare tokens
        tokens = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)
        tokens.clamp_(max=logits.size(1) - 1)
        return torch.cat([tokens.double(), logprobs.gather(1, tokens).double()], dim=1).T


def _most_likely(weights: Tensor, top_k: int, top_p: float) -> Tensor:
    """Keep the top k, and of those the fewest that hold `top_p` of their probability."""
    ranked, tokens = weights.topk(top_k if 0 < top_k < weights.size(1) else weights.size(1))
    if top_p < 1:
        ranked = ranked * (ranked.cumsum(-1) - ranked < top_p * ranked.sum(-1, keepdim=True))
    return torch.zeros_like(weights).scatter_(1, tokens, ranked)
