"""Sampling from the policy, wherever the samplers are."""

from dataclasses import dataclass

import numpy as np

from suite.config.config import Config
from suite.data.batch import Array, Branch, Example, Group
from suite.recipes.verbs import peak_memory
from suite.runtime.messages import Completion, Generate, Generated, Publish, Request
from suite.runtime.workers import Workers
from suite.telemetry.metrics import Mean, Metrics


@dataclass(frozen=True)
class Samples:
    """The sampled token ids, unchanged, as a group per prompt."""

    examples: list[Example]
    groups: list[Group]
    completions: list[Completion]
    version: int  # of the weights that sampled them
    metrics: Metrics

    @property
    def logprobs(self) -> list[Array]:
        return [completion.logprobs for completion in self.completions]


class Samplers:
    def __init__(self, config: Config, workers: Workers) -> None:
        self._workers, self._limit = workers, (config.runtime.stall_timeout, "stall_timeout")
        self._forgetful = config.paging.sleep_level == 2 and config.pool("rollout").name == "train"
        self._version: int | None = None  # nothing is assumed of the samplers before the first publish

    def sample(self, examples: list[Example], count: int, version: int, stream: tuple[int, ...]) -> Samples:
        """`count` completions of each example, from the weights that the trainer has now."""
        self._publish(version)
        workers, replicas = self._workers, self._workers.of("rollout")
        shares = _deal([example.group.prefix for example in examples], count, len(replicas))
        sent = [
            workers.send(worker, Generate(version, stream, share))
            for worker, share in zip(replicas, shares, strict=True)
        ]
        replies: list[Generated] = workers.wait(sent, "generate", *self._limit)

        by_index: dict[int, Completion] = {}
        routing: dict[int, Array | None] = {}
        for share, reply in zip(shares, replies, strict=True):
            for request, sampled in zip(share, reply.results, strict=True):
                by_index |= zip(request.samples, sampled.completions, strict=True)
                routing[request.samples[0] // count] = sampled.prompt_experts
        completions = [by_index[index] for index in range(len(by_index))]
        tails = [Branch(each.tokens, np.ones(len(each.tokens), bool), each.experts) for each in completions]
        groups = [
            Group(example.group.prefix, tails[index * count : (index + 1) * count], routing[index])
            for index, example in enumerate(examples)
        ]
        metrics: Metrics = {
            "completion_length": Mean.of([len(completion.tokens) for completion in completions]),
            "truncated_share": Mean.of([completion.truncated for completion in completions]),
        }
        return Samples(examples, groups, completions, version, metrics | peak_memory("generate", replies))

    def _publish(self, version: int) -> None:
        everything = self._version is None or self._forgetful
        if everything or version != self._version:
            sent = [
                self._workers.send(worker, Publish(version, everything))
                for worker in self._workers.of("train", "rollout")
            ]
            self._workers.wait(sent, "publish", *self._limit)
            self._version = version


def _deal(prompts: list[Array], count: int, replicas: int) -> list[list[Request]]:
    """A prompt's samples stay together, so that it is prefilled once, unless replicas would be left idle."""
    parts = min(count, max(1, replicas // len(prompts)))
    requests = [
        Request(prompt, (index * count + samples).tolist())
        for index, prompt in enumerate(prompts)
        for samples in np.array_split(np.arange(count), parts)
    ]
    requests.sort(key=lambda request: len(request.prompt))  # a wave's cache is as wide as its longest prompt
    return [requests[replica::replicas] for replica in range(replicas)]
