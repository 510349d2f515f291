"""vLLM as the sampler. All ranks of a replica get the same calls, and so schedule alike."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace
from torch import Tensor

from suite.batch.groups import Array
from suite.common import heartbeat
from suite.common.errors import ConfigError
from suite.config.sampling import SamplingSettings
from suite.models.architecture import Architecture
from suite.models.traced import TracedArchitecture
from suite.rollout import vllm_weights
from suite.rollout.pending import PendingRequest, PendingRequests
from suite.rollout.prompts import shown_images
from suite.rollout.vllm_images import ImagePrompts
from suite.rollout.vllm_routing import first_routed_token, take_routing
from suite.rollout.vllm_weights import NamedWeights
from suite.rpc.messages import Completion, Request
from suite.weights.adapters import Adapters


class VllmSampler:
    def __init__(
        self,
        engine: Any,
        settings: SamplingSettings,
        stop_tokens: Sequence[int],
        seed: int,
        images: ImagePrompts | None,
    ) -> None:
        self._engine, self._settings, self._stop_tokens, self._seed = engine, settings, list(stop_tokens), seed
        self.pending = PendingRequests(settings.temperature)
        self._ids: dict[tuple[int, int], str] = {}  # vLLM's own for each unfinished sample, by its key and number
        self._images = images
        self._adapter: Any = None
        self._has_loaded = False
        self._finished = self._finished_tokens = 0

    @property
    def busy(self) -> bool:
        return bool(self.pending.open)

    @property
    def room(self) -> int:
        """vLLM takes cache as completions grow and copes when it runs out, so they claim only their likely length."""
        config = self._engine.vllm_config
        likely = math.ceil(1.5 * self._finished_tokens / self._finished) if self._finished else math.inf
        claimed = running = 0
        for pending in self.pending.open.values():
            samples = len(pending.unfinished)
            claimed += len(pending.request.prompt) + samples * int(min(likely, pending.request.max_tokens))
            running += samples
        tokens = self._settings.max_cache_tokens or config.cache_config.num_gpu_blocks * config.cache_config.block_size
        return tokens - claimed if running < config.scheduler_config.max_num_seqs else min(0, tokens - claimed)

    def add(self, requests: Sequence[Request]) -> None:
        if self._images:
            self._images.loader.expect(shown_images(requests))
        for request in requests:
            self._submit(self.pending.add(request))

    def step(self) -> None:
        heartbeat.beat()
        for output in self._engine.step():
            key, sample = map(int, output.request_id.split("."))
            pending, (completed,) = self.pending.open[key], output.outputs
            del self._ids[key, sample]
            self.pending.finish(pending, sample, self._completion(pending, sample, completed))
        if not self.busy:
            self._drain()

    def pause(self, keys: Collection[int]) -> None:
        """End these requests as they stand. vLLM returns nothing of an aborted one, so its next token is its last."""
        for key, sample in [place for place in self._ids if place[0] in keys]:
            scheduled, pending = self._scheduled(key, sample), self.pending.open[key]
            if scheduled.num_output_tokens:
                scheduled.max_tokens = min(scheduled.max_tokens, scheduled.num_output_tokens + 1)
            else:
                self._engine.abort_request([self._ids.pop((key, sample))], internal=True)
                self.pending.finish(pending, sample, pending.drawn[sample])
        while not self.pending.open.keys().isdisjoint(keys):
            self.step()
        if not self.busy:
            self._drain()

    def draft(self, pending: PendingRequest) -> Array:
        """The tokens that the request's first completion has so far."""
        new = self._scheduled(pending.request.key, 0).output_token_ids if 0 in pending.unfinished else ()
        return np.array([*pending.drawn[0].tokens, *new], np.int32)

    def forget(self) -> None:
        """Earlier turns lie in vLLM's prefix cache, which it empties when it sleeps or gets new weights."""

    def _scheduled(self, key: int, sample: int) -> Any:
        return self._engine.engine_core.engine_core.scheduler.requests[self._ids[key, sample]]

    def _drain(self) -> None:
        """On a GPU vLLM schedules a step ahead, so one is still under way when the last completion has ended.

        It must not outlast the call: the worker may next sleep, change the weights, or wait for a command.
        """
        while self._engine.engine_core.engine_core.batch_queue:
            self._engine.step()

    def load(self, weights: NamedWeights, model: Architecture, adapters: Adapters | None, base: bool) -> None:
        """Take whole weights that are vLLM's to keep: the base model's if `base`, and then any adapters'."""
        factors: dict[str, Tensor] = {}
        weights = vllm_weights.setting_aside(weights, factors, r".*\.lora_[AB]\.weight")
        if isinstance(model, TracedArchitecture) and not self._images:
            unused = model.tower_weights
            weights = ((name, weight) for name, weight in weights if name not in unused)
        unproved = base and isinstance(model, TracedArchitecture) and not self._has_loaded
        if unproved:
            vllm_weights.mark_unloaded(self._engine)
        if base:
            vllm_weights.reload_model(self._engine, weights, model)
        for name, _ in weights:
            raise RuntimeError(f"vLLM did not take {name}")
        if unproved:
            vllm_weights.check_loaded(self._engine)
        self._has_loaded = True
        if adapters:
            self._adapter = vllm_weights.load_adapter(self._engine, factors, adapters, self._adapter)
        if self._images:
            self._engine.reset_encoder_cache()
        if not self._engine.reset_prefix_cache():
            raise RuntimeError("vLLM kept keys and values of the old weights in its prefix cache")

    def _submit(self, pending: PendingRequest) -> None:
        """Each sample is a request with its own seed. They share their prompt through the prefix cache."""
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        request, settings = pending.request, self._settings
        if len(request.prompt) >= (limit := self._engine.model_config.max_model_len):
            problem = f"a prompt of {len(request.prompt)} tokens leaves no room in the {limit} that vLLM takes"
            raise ConfigError(f"{problem}. Raise `vllm_max_model_len`, or lower `max_length`.")
        prompt = self._prompt(request)
        for sample, seed in enumerate(request.seeds):
            drawn = pending.drawn[sample].tokens
            entropy = [self._seed, len(seed), *seed, *([len(drawn)] if len(drawn) else [])]
            (mixed,) = np.random.SeedSequence(entropy).generate_state(1, np.uint64)
            parameters = SamplingParams(
                seed=int(mixed) >> 1,  # vLLM keeps it as a signed 64-bit number
                temperature=pending.temperature,
                top_p=settings.top_p,
                top_k=max(settings.top_k, 0),
                max_tokens=self._limit(request) - len(drawn),
                stop_token_ids=self._stop_tokens,
                ignore_eos=True,
                routed_experts_prompt_start=first_routed_token(pending, sample),
                logprobs=0,
                flat_logprobs=True,
                detokenize=False,
                output_kind=RequestOutputKind.FINAL_ONLY,
            )
            own = self._prompt(replace(request, prompt=np.append(request.prompt, drawn))) if len(drawn) else prompt
            name = f"{request.key}.{sample}"
            self._ids[request.key, sample] = self._engine.add_request(name, own, parameters, lora_request=self._adapter)

    def _prompt(self, request: Request) -> Any:
        if self._images and any(shown_images([request])):
            return self._images.prompt(request)
        return {"type": "token", "prompt_token_ids": request.prompt.tolist()}

    def _limit(self, request: Request) -> int:
        return min(request.max_tokens, self._engine.model_config.max_model_len - len(request.prompt))

    def _completion(self, pending: PendingRequest, sample: int, output: Any) -> Completion:
        begun = pending.drawn[sample]
        tokens = np.array([*begun.tokens, *output.token_ids], np.int32)
        logprobs = np.array(output.logprobs.logprobs, np.float32)[output.logprobs.start_indices]
        logprobs = np.concatenate([begun.logprobs, logprobs])
        if output.finish_reason not in ("stop", "length") or len(logprobs) != len(tokens):
            raise RuntimeError(f"vLLM ended a completion early: {output.finish_reason}")
        if not np.isfinite(logprobs).all():
            raise FloatingPointError("the sampler's probabilities are not finite: the weights have diverged")
        truncated = int(tokens[-1]) not in self._stop_tokens
        paused = truncated and len(tokens) < self._limit(pending.request)
        if not paused:
            self._finished += 1
            self._finished_tokens += len(tokens)
        return Completion(tokens, logprobs, truncated, take_routing(pending, sample, output), paused)
