"""What a recipe can ask of a model. Packing, ranks and placement end here."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from msgspec.structs import replace

from suite.config.config import Config
from suite.data.batch import Array, Group, branches, scored_tokens
from suite.data.packing import Bundle, Limits, pack
from suite.losses.loss import Loss, NoTargets, Reading
from suite.runtime.messages import Forward, Forwarded, Share
from suite.runtime.workers import Workers
from suite.telemetry.metrics import Mean, Metrics, combine


@dataclass
class Scorer:
    """A model in the train pool, run without gradients."""

    config: Config
    workers: Workers
    name: Literal["policy", "reference"]

    def read(self, groups: Sequence[Group], reading: Reading) -> list[Array]:
        """The head's outputs for each sequence."""
        if self.name == "reference":  # it routes for itself
            groups = [Group(group.prefix, [replace(b, experts=None) for b in group.branches]) for group in groups]
        packed = self._pack(groups, training=False, whole_groups=False)
        replies = self._forward(packed, Forward(self.name, [], reading), NoTargets())
        sizes = [int(branch.scored.sum()) if reading.readout == "scored" else 1 for branch in branches(groups)]
        outputs: dict[int, Array] = {}
        for microbatches, reply in zip(packed, (reply for reply in replies if reply.outputs), strict=True):
            for bundles, values in zip(microbatches, reply.outputs, strict=True):
                places = _places(bundles)
                outputs |= zip(
                    places,
                    np.split(values, np.cumsum([sizes[place] for place in places], dtype=int)),
                    strict=False,
                )
        return [outputs[place] for place in range(len(sizes))]

    def logprobs(self, groups: Sequence[Group], temperature: float = 1.0) -> list[Array]:
        return self.read(groups, Reading(temperature=temperature))

    def sequence_logprobs(self, groups: Sequence[Group]) -> Array:
        return np.array([values.sum(dtype=np.float64) for values in self.logprobs(groups)])

    def _pack(self, groups: Sequence[Group], training: bool, whole_groups: bool) -> list[list[list[Bundle]]]:
        batch, layout = self.config.batch, self.config.layout
        budget = None if training else batch.max_tokens_per_inference_batch
        limits = Limits(
            tokens=budget or batch.max_tokens_per_microbatch,
            sequences=None if budget else batch.micro_batch_size,
            ranks=self.config.dp,
            multiple=layout.pp,  # the interleaved schedule needs it, and fewer would leave stages idle
            whole_groups=whole_groups,
        )
        return pack(groups, limits)

    def _forward(self, packed: list[list[list[Bundle]]], command: Forward[Any], targets: Any) -> list[Forwarded]:
        commands = [replace(command, microbatches=[_share(bundles, targets) for bundles in own]) for own in packed]
        inner = self.config.layout.tp * self.config.layout.cp  # Megatron orders ranks as tp, cp, dp, pp
        replies = [
            self.workers.send(worker, commands[worker.rank // inner % len(commands)])
            for worker in self.workers.of("train")
        ]
        phase = "train" if command.step else self.name
        return self.workers.wait(replies, phase, self.config.runtime.stall_timeout, "stall_timeout")


@dataclass
class Policy(Scorer):
    version: int = 0  # the steps taken
    training: bool = True  # off, `train_step` only measures: validation is the same recipe on other rows

    def train_step(self, groups: list[Group], loss: Loss, targets: Any = NoTargets()) -> Metrics:  # noqa: B008
        """One optimizer step on all the groups. Its metrics are those before the update."""
        packed = self._pack(groups, self.training, loss.whole_groups)
        bundles = [bundle for own in packed for microbatch in own for bundle in microbatch]
        unfed = len(branches(groups)) if loss.reading.readout == "scored" else 0
        tokens, denominator = sum(bundle.tokens for bundle in bundles), loss.denominator(groups)
        step = self.version + 1 if self.training else None
        replies = self._forward(
            packed, Forward("policy", [], loss.reading, loss, denominator, step, tokens - unfed), targets
        )
        metrics = combine({name: Mean(*sums) for name, sums in reply.sums.items()} for reply in replies)
        for name, size in (("loss", denominator), ("aux_loss", 1)):
            if isinstance(mean := metrics.get(name), Mean):
                metrics[name] = Mean(mean.total, size)
        metrics["tokens"] = scored_tokens(groups) or tokens
        if self.training:
            self.version += 1
            metrics |= {"grad_norm": replies[0].grad_norm, "lr": replies[0].lr}
        return metrics | peak_memory("train", replies)


def peak_memory(phase: str, replies: Sequence[Any]) -> Metrics:
    peak = max(reply.peak_memory for reply in replies)
    return {f"{phase}_memory_gib": Mean(peak / 2**30, 1)} if peak else {}


def _places(bundles: list[Bundle]) -> list[int]:
    return list(itertools.chain.from_iterable(bundle.places for bundle in bundles))


def _share(bundles: list[Bundle], targets: Any) -> Share:
    places = _places(bundles)
    arrays = {
        field.name: np.concatenate([np.atleast_1d(entries[place]) for place in places]).astype(np.float32)
        for field in dataclasses.fields(targets)
        if places and (entries := getattr(targets, field.name)) is not None
    }
    return Share([bundle.group for bundle in bundles], arrays)
