"""The built-in sampler: each prompt is prefilled once, and its completions join those that are being decoded."""

import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from suite.common import heartbeat
from suite.config.sampler_sizes import DRAW_ROWS, PAGE, PREFILL_TOKENS
from suite.config.sections import SamplingSettings
from suite.device.device import Device
from suite.models.architecture import Architecture
from suite.models.traced import TracedArchitecture
from suite.rollout.kv_cache import Cache
from suite.rollout.network import Network
from suite.rollout.pending import PendingRequests
from suite.rollout.prompts import Prompts, shown_images
from suite.rollout.running import RunningCompletions
from suite.rollout.schedule import Cohort, Schedule
from suite.rpc.messages import Generate, Sampled
from suite.weights.adapters import Adapters
from suite.weights.pieces import Pieces

if TYPE_CHECKING:
    from suite.rollout.hosted_network import HostedNetwork


def build_network(
    model: Architecture,
    adapters: Adapters | None,
    dtype: torch.dtype,
    device: Device,
    vocab: int | None = None,
    lender: Pieces | None = None,
) -> "Network | HostedNetwork":
    if isinstance(model, TracedArchitecture):
        from suite.rollout.hosted_network import HostedNetwork  # transformers takes seconds to import

        return HostedNetwork(model, adapters, dtype, device, vocab, lender)
    return Network(model, adapters, dtype, device, vocab, lender)


class Sampler:
    def __init__(
        self, network: "Network | HostedNetwork", settings: SamplingSettings, stop_tokens: Sequence[int], seed: int
    ) -> None:
        self.network = network
        self._settings = settings
        self._stop_tokens = stop_tokens
        self._seed = seed
        self._replays = network.reports_experts and settings.moe_routing_replay
        self._pending = PendingRequests(settings.temperature)
        self._start_afresh()

    @property
    def room(self) -> int:
        return self._schedule.room

    @property
    def busy(self) -> bool:
        return bool(self._pending.open)

    @torch.no_grad()
    def generate(self, command: Generate) -> list[Sampled]:
        """The requests that end during this call."""
        if not self.busy:
            self._start_afresh()  # other roles may have taken or freed memory
        for request in command.requests:
            self._schedule.add(self._pending.add(request))
        if self.network.encoder:
            self.network.encoder.loader.expect(dict.fromkeys(shown_images(command.requests)))
        for _ in itertools.count() if command.steps is None else range(command.steps):
            if not self.busy:
                break
            self._step()
        if not self.busy:
            self._start_afresh()  # frees the cache
        return self._pending.collect()

    def _start_afresh(self) -> None:
        network = self.network
        model, shape = network.model, network.model.cache_shape
        self._cache = Cache(shape, network.dtype, network.device, PAGE)  # the old one must not count as taken
        tokens = self._settings.max_cache_tokens or self._tokens_that_fit()
        if not shape.paged:
            tokens = 1  # so each sequence runs alone
        page = min(PAGE, 1 << (tokens // 64).bit_length())  # a small cache is not to be lost to rounding
        self._cache = Cache(shape, network.dtype, network.device, page)
        self._schedule = Schedule(tokens, page, shape.row_tokens(network.dtype.itemsize))
        self._running = RunningCompletions(self._stop_tokens, (model.layers, model.top_k) if self._replays else None)
        self._rows = np.zeros((0, 2), object)  # each one's cohort, and its sample

    def _tokens_that_fit(self) -> int:
        """In half the free memory: prefill and the logits need some of the rest. Rounded, so that runs repeat."""
        network = self.network
        token_bytes = network.model.cache_shape.token_bytes(network.dtype.itemsize)
        tokens = network.device.free_memory() // 2 // max(1, token_bytes)
        coarse = max(0, tokens.bit_length() - 4)
        return tokens >> coarse << coarse

    def _step(self) -> None:
        """One more token for every running completion, and the first for those that now have room."""
        heartbeat.beat()
        logits = [self._decode()] if len(self._running) else []
        if cohorts := self._schedule.admit():
            self._make_room(len(self._running) + sum(len(cohort.samples) for cohort in cohorts))
            logits += map(self._prefill, _in_parts(cohorts))
        uniforms, temperatures = self.network.device.put(
            np.stack([self._running.next_uniforms(), self._running.temperatures])
        )
        parts = [part for each in logits for part in each.split(DRAW_ROWS)]
        sizes = [len(part) for part in parts]
        draws = map(self._draw, parts, uniforms.split(sizes), temperatures.split(sizes))
        drawn = torch.cat(list(draws)).T.cpu().numpy()  # the tokens, and their log-probabilities
        if np.isnan(drawn).any():
            raise FloatingPointError("the sampler's probabilities are not finite: the weights have diverged")
        finished = self._running.append(*drawn)
        if finished.any():
            for (cohort, sample), completion in zip(self._rows[finished], self._running.retire(finished), strict=True):
                self._schedule.release(cohort)
                self._pending.finish(cohort.pending, sample, completion)
            self._rows = self._rows[~finished]
            self._cache.retire(finished)

    def _make_room(self, rows: int) -> None:
        """The pages take only the memory that requests have claimed, and leave that of these rows' states."""
        schedule, capacity = self._schedule, self._cache.capacity
        states = rows * schedule.state_pages
        least = schedule.admitted - states
        most = max(least, schedule.pages - states)
        if capacity < least:
            self._cache.resize(min(most, max(schedule.claimed - states, 2 * capacity)))
        elif states and capacity > most:
            self._cache.resize((least + most) // 2)  # halfway, since each change copies the pages

    def _decode(self) -> Tensor:
        network = self.network
        tokens = network.device.put(self._running.last_tokens())
        hidden, experts = network.decode(self._cache, tokens)
        if experts is not None and self._replays:
            self._running.note_experts(experts.cpu().numpy())
        return network.logits(hidden)

    def _prefill(self, cohorts: list[Cohort]) -> Tensor:
        """Give each sample a row, and return the logits of its first token."""
        heartbeat.beat()
        network = self.network
        rows = [(cohort, sample) for cohort in cohorts for sample in cohort.samples]
        self._rows = np.concatenate([self._rows, np.array(rows, object)])
        self._running.add(
            [[self._seed, *cohort.pending.request.seeds[sample]] for cohort, sample in rows],
            [cohort.pending.request.max_tokens for cohort, _ in rows],
            [cohort.pending.temperature for cohort, _ in rows],
        )
        prompts = Prompts.of(cohorts)
        hidden, experts = network.prefill(self._cache, prompts)
        if experts is not None and self._replays:
            routings = np.split(experts.cpu().numpy(), prompts.batch.query_bounds[1:-1])
            for cohort, routing in zip(cohorts, routings, strict=True):
                cohort.pending.prompt_experts = routing
        return network.logits(hidden)[network.device.put(prompts.of_rows)]

    def _draw(self, logits: Tensor, uniforms: Tensor, temperatures: Tensor) -> Tensor:
        """[rows, 2]: a token per row, and its log-probability under the full softmax, as the trainer scores it."""
        settings = self._settings
        greedy = temperatures[:, None] == 0
        logprobs = logits.div_(temperatures[:, None].float().masked_fill(greedy, 1)).log_softmax(-1)
        weights = logprobs.exp()
        if settings.truncates:
            weights = _most_likely(weights, settings.top_k, settings.top_p)
        cumulative = weights.double().cumsum_(-1)  # float32 would lose the rare tokens
        tokens = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)
        tokens = torch.where(greedy, logits.argmax(-1, keepdim=True), tokens.clamp_(max=logits.size(1) - 1))
        return torch.cat([tokens.double(), logprobs.gather(1, tokens).double()], dim=1)


def _in_parts(cohorts: list[Cohort]) -> Iterator[list[Cohort]]:
    """As many prompts at a time as one pass takes, and at least one."""
    part: list[Cohort] = []
    tokens = 0
    for cohort in cohorts:
        tokens += len(cohort.pending.request.prompt)
        if part and tokens > PREFILL_TOKENS:
            yield part
            part, tokens = [], len(cohort.pending.request.prompt)
        part.append(cohort)
    yield part


def _most_likely(weights: Tensor, top_k: int, top_p: float) -> Tensor:
    """Keep the top k, and of those the fewest that hold `top_p` of their probability."""
    ranked, tokens = weights.topk(top_k if 0 < top_k < weights.size(1) else weights.size(1))
    if top_p < 1:
        ranked = ranked * (ranked.cumsum(-1) - ranked < top_p * ranked.sum(-1, keepdim=True))
    return torch.zeros_like(weights).scatter_(1, tokens, ranked)
