"""The built-in sampler: each prompt is prefilled once, and its completions join those that are being decoded."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from suite.batch.groups import Array
from suite.common import heartbeat
from suite.config.sampler_sizes import DRAW_ROWS, PAGE
from suite.config.sampling import SamplingSettings
from suite.device.device import Device
from suite.models.architecture import Architecture
from suite.models.traced import TracedArchitecture
from suite.rollout.kept_turns import KeptTurns
from suite.rollout.kv_cache import Cache
from suite.rollout.network import Network
from suite.rollout.pending import PendingRequest, PendingRequests
from suite.rollout.prompts import Prompts, in_passes, shown_images
from suite.rollout.running import RunningCompletions
from suite.rollout.schedule import Cohort, Schedule
from suite.rpc.messages import Completion, Request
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
        self._token_bytes = max(1, network.model.cache_shape.token_bytes(network.dtype.itemsize))
        self.pending = PendingRequests(settings.temperature)
        self._turns = KeptTurns(network.model)
        self._start_afresh()

    @property
    def room(self) -> int:
        return (self._schedule.pages - self._claimed_pages() - self._schedule.waiting_pages) * self._schedule.page

    @property
    def busy(self) -> bool:
        return bool(self.pending.open)

    def add(self, requests: Sequence[Request]) -> None:
        if not self.busy:
            self._start_afresh()  # other roles may have taken or freed memory
        for request in requests:
            self._schedule.add(self.pending.add(request))
        if self.network.encoder:
            self.network.encoder.loader.expect(dict.fromkeys(shown_images(requests)))

    @torch.no_grad()
    def step(self) -> None:
        """One more token for every running completion, and the first for those that now have room."""
        heartbeat.beat()
        self._preempt()
        self._make_room([])
        logits = [self._decode()] if len(self._running) else []
        if cohorts := self._schedule.admit(self._claimed_pages):
            histories = {cohort: self._turns.take(cohort) for cohort in cohorts}
            self._make_room(cohorts)
            logits += [self._prefill(prompts) for prompts in in_passes(histories)]
        uniforms, temperatures = self.network.device.put(
            np.stack([self._running.next_uniforms(), self._running.temperatures])
        )
        parts = [part for each in logits for part in each.split(DRAW_ROWS)]
        sizes = [len(part) for part in parts]
        draws = map(self._draw, parts, uniforms.split(sizes), temperatures.split(sizes))
        drawn = torch.cat(list(draws)).T.cpu().numpy()  # the tokens, and their log-probabilities
        if np.isnan(drawn).any():
            raise FloatingPointError("the sampler's probabilities are not finite: the weights have diverged")
        if (finished := self._running.append(*drawn)).any():
            self._finish(finished, paused=False)

    def pause(self, keys: Collection[int]) -> None:
        """End these requests as they stand."""
        for cohort in self._schedule.withdraw(keys):
            for sample in cohort.samples:
                self.pending.finish(cohort.pending, sample, cohort.pending.drawn[sample])
        self._finish(np.array([cohort.request.key in keys for cohort, _ in self._rows], bool), paused=True)

    def draft(self, pending: PendingRequest) -> Array:
        """The tokens that the request's first completion has so far."""
        rows = (row for row, (cohort, sample) in enumerate(self._rows) if cohort.pending is pending and not sample)
        return next(map(self._running.tokens, rows), pending.drawn[0].tokens)

    def forget(self) -> None:
        """Drop the keys of earlier turns: the weights change, or another role needs the memory."""
        self._turns.trim(0)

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
        device = self.network.device
        tokens = (device.free_memory() + self._turns.nbytes * device.gpu) // 2 // self._token_bytes
        coarse = max(0, tokens.bit_length() - 4)
        return tokens >> coarse << coarse

    def _claimed_pages(self) -> int:
        return self._cache.prompt_pages + self._schedule.claim(self._running.lengths, self._running.limits)

    def _needed_pages(self) -> int:
        """Once each row has read its last token, but without the rows' states."""
        return self._cache.prompt_pages + self._schedule.pages_for(self._running.lengths)

    def _preempt(self) -> None:
        """Where completions have outgrown the cache, the newest wait. Their tokens are later read again."""
        schedule = self._schedule
        while len(self._rows) > 1 and self._needed_pages() + len(self._rows) * schedule.state_pages > schedule.pages:
            last = np.arange(len(self._rows)) == len(self._rows) - 1
            ((cohort, sample, completion),) = self._retire(last, paused=True)
            cohort.pending.drawn[sample] = completion
            schedule.put_back(cohort.pending, sample)

    def _make_room(self, cohorts: list[Cohort]) -> None:
        """The pages grow with their use. They leave the memory of the rows' states, and kept turns get the rest."""
        schedule, capacity = self._schedule, self._cache.capacity
        states = (len(self._rows) + sum(len(cohort.samples) for cohort in cohorts)) * schedule.state_pages
        least = self._needed_pages() + sum(map(schedule.pages_at_start, cohorts))
        most = max(least, schedule.pages - states)
        if capacity < least or capacity > most or capacity > 4 * least:
            capacity = min(most, 2 * least)
            if not (cohorts and len(self._rows)):  # unless requests keep joining, their limits bound what is needed
                capacity = min(capacity, self._pages_at_limits(cohorts))
        self._turns.trim(max(0, most - capacity) * schedule.page * self._token_bytes)
        if capacity != self._cache.capacity:
            self._cache.resize(capacity)

    def _pages_at_limits(self, cohorts: list[Cohort]) -> int:
        pages_for = self._schedule.pages_for
        new = (
            pages_for(len(each.request.prompt)) + len(each.samples) * pages_for(each.request.max_tokens)
            for each in cohorts
        )
        return self._cache.prompt_pages + pages_for(self._running.limits) + sum(new)

    def _finish(self, rows: Array, paused: bool) -> None:
        # An update pauses all rows at once. Their copies would be of no use, and might not fit beside the cache.
        for row in () if paused else np.flatnonzero(rows).tolist():
            cohort, sample = self._rows[row]
            self._turns.keep(cohort.request, sample, self._running.tokens(row), partial(self._cache.history, row))
        for cohort, sample, completion in self._retire(rows, paused) if rows.any() else ():
            self.pending.finish(cohort.pending, sample, completion)
        if not self.busy:
            self._start_afresh()  # frees the cache

    def _retire(self, rows: Array, paused: bool) -> list[tuple[Cohort, int, Completion]]:
        pairs = zip(self._rows[rows], self._running.retire(rows, paused), strict=True)
        self._rows = self._rows[~rows]
        self._cache.retire(rows)
        return [(cohort, sample, completion) for (cohort, sample), completion in pairs]

    def _decode(self) -> Tensor:
        network = self.network
        tokens = network.device.put(self._running.last_tokens())
        hidden, experts = network.decode(self._cache, tokens)
        if experts is not None and self._replays:
            self._running.note_experts(experts.cpu().numpy())
        return network.logits(hidden)

    def _prefill(self, prompts: Prompts) -> Tensor:
        """Give each sample a row, and return the logits of its next token."""
        heartbeat.beat()
        network = self.network
        rows = [(cohort, sample) for cohort in prompts.cohorts for sample in cohort.samples]
        self._rows = np.concatenate([self._rows, np.array(rows, object)])
        self._running.add(
            [[self._seed, *cohort.request.seeds[sample]] for cohort, sample in rows],
            [cohort.request.max_tokens for cohort, _ in rows],
            [cohort.pending.temperature for cohort, _ in rows],
            [cohort.pending.drawn[sample] for cohort, sample in rows],
        )
        hidden, experts = network.prefill(self._cache, prompts)
        if experts is not None and self._replays:
            routing = experts.cpu().numpy()
            self._running.note_experts(routing[prompts.batch.reads])
            for cohort, own in zip(prompts.cohorts, prompts.of_prompts(routing), strict=True):
                cohort.pending.note_prompt_experts(own)
        return network.logits(hidden)[network.device.put(prompts.row_reads)]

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


def _most_likely(weights: Tensor, top_k: int, top_p: float) -> Tensor:
    """Keep the top k, and of those the fewest that hold `top_p` of their probability."""
    ranked, tokens = weights.topk(top_k if 0 < top_k < weights.size(1) else weights.size(1))
    if top_p < 1:
        ranked = ranked * (ranked.cumsum(-1) - ranked < top_p * ranked.sum(-1, keepdim=True))
    return torch.zeros_like(weights).scatter_(1, tokens, ranked)
