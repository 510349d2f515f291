"""Sampling from the policy or the teacher, wherever the samplers are."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from suite.config.config import Config
from suite.data.batch import Array, Branch, Example, Group
from suite.runtime.messages import Completion, Generate, Generated, Publish, Request
from suite.runtime.workers import Workers
from suite.telemetry.metrics import Mean, Metrics


@dataclass(frozen=True)
class Rollout:
    """One prompt's completions. Their token ids are the sampled ones, unchanged."""

    example: Example
    completions: list[Completion]
    prompt_experts: Array | None
    version: int  # of the weights that sampled them

    def group(self, trained: Iterable[bool] | None = None) -> Group:
        """`trained` can leave completions out of the loss."""
        flags = [True] * len(self.completions) if trained is None else trained
        tails = [
            Branch(each.tokens, np.full(len(each.tokens), flag), each.experts)
            for each, flag in zip(self.completions, flags, strict=True)
        ]
        return Group(self.example.group.prefix, tails, self.prompt_experts)


def completions(rollouts: Iterable[Rollout]) -> list[Completion]:
    return [completion for rollout in rollouts for completion in rollout.completions]


def sampled_logprobs(rollouts: list[Rollout], groups: list[Group]) -> list[Array]:
    """The sampler's log-probabilities of the tokens that `groups` score."""
    tails = (branch for group in groups for branch in group.branches)
    return [each.logprobs[branch.scored] for each, branch in zip(completions(rollouts), tails, strict=True)]


class Samplers:
    def __init__(self, config: Config, workers: Workers, model: Literal["policy", "teacher"] = "policy") -> None:
        self._workers, self._limit = workers, (config.runtime.stall_timeout, "stall_timeout")
        self._model, self._role = model, "rollout" if model == "policy" else "teacher"
        assert config.sampling
        self._count, self._length = config.algorithm.samples_per_row, config.sampling.max_completion_length
        self._width = config.replica_size if model == "policy" else 1
        self._forgetful = config.paging.sleep_level == 2 and len(config.pool(self._role).roles) > 1
        self._version: int | None = None  # nothing is assumed of the samplers before the first publish

    def sample(self, examples: list[Example], version: int, stream: tuple[int, ...]) -> tuple[list[Rollout], Metrics]:
        """From the weights that the trainer has now."""
        if self._model == "policy":
            self._publish(version)
        workers, replicas, count = self._workers, self._workers.of(self._role), self._count
        shares = _deal(
            [example.group.prefix for example in examples], count, len(replicas) // self._width, stream, self._length
        )
        commands = [Generate(version, share, None, self._model) for share in shares for _ in range(self._width)]
        replies: list[Generated] = workers.wait(list(map(workers.send, replicas, commands)), "generate", *self._limit)

        sampled: dict[int, Completion] = {}
        routing: dict[int, Array | None] = {}
        for result in (result for reply in replies[:: self._width] for result in reply.results):
            sampled |= enumerate(result.completions, result.key)
            routing[result.key // count] = result.prompt_experts
        rollouts = [
            Rollout(example, [sampled[index * count + each] for each in range(count)], routing[index], version)
            for index, example in enumerate(examples)
        ]
        metrics: Metrics = {
            "completion_length": Mean.of([len(completion.tokens) for completion in sampled.values()]),
            "truncated_share": Mean.of([completion.truncated for completion in sampled.values()]),
        }
        return rollouts, metrics

    def _publish(self, version: int) -> None:
        everything = self._version is None or self._forgetful
        if everything or version != self._version:
            workers, command = self._workers, Publish(version, everything)
            workers.wait(
                [workers.send(each, command) for each in workers.of("train", "rollout")], "publish", *self._limit
            )
            self._version = version


def _deal(prompts: list[Array], count: int, replicas: int, stream: tuple[int, ...], length: int) -> list[list[Request]]:
    """A prompt's samples stay together, so that it is prefilled once, unless replicas would be left idle."""
    parts = min(count, max(1, replicas // len(prompts)))
    requests = [
        Request(index * count + int(samples[0]), prompt, [(*stream, index * count + int(n)) for n in samples], length)
        for index, prompt in enumerate(prompts)
        for samples in np.array_split(np.arange(count), parts)
    ]
    requests.sort(key=lambda request: len(request.prompt))  # a wave's cache is as wide as its longest prompt
    return [requests[replica::replicas] for replica in range(replicas)]
