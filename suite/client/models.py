"""What a recipe can ask of a model. Packing, ranks and placement end here."""

import collections
import dataclasses
import itertools
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec.structs import replace

from suite.batch.groups import Array, Group, branches, scored_tokens
from suite.batch.packing import Bundle, Costs, Limits, pack, whole_bundles
from suite.common.metrics import Mean, Metrics, combine
from suite.config.config import Config
from suite.losses.loss import HeadSpec, Loss, NoTargets
from suite.rpc.messages import Deliver, Forward, Forwarded, Message, MicrobatchInput, ModelName, Transfer, phase_of
from suite.rpc.workers import Worker, Workers

Packed = list[list[list[Bundle]]]  # for each data-parallel rank, its microbatches
_BATCH_NUMBERS = itertools.count()


@dataclass(frozen=True)
class TeacherStates:
    """The teacher's last hidden states for a batch. They stay with the workers; this says which rank has each."""

    holders: dict[int, int]
    batch: int
    delivered: threading.Event = dataclasses.field(default_factory=threading.Event)


@dataclass
class Scorer:
    """A model that is run without gradients."""

    config: Config
    workers: Workers
    name: ModelName
    costs: Costs = dataclasses.field(default=Costs(), kw_only=True)

    def read(self, groups: Sequence[Group], head_spec: HeadSpec) -> list[Array]:
        """The head's outputs for each sequence."""
        sizes = [int(branch.scored.sum()) if head_spec.readout == "scored" else 1 for branch in branches(groups)]
        outputs: dict[int, Array] = {}
        for _, microbatches, reply in self._infer(groups, head_spec):
            for places, values in zip(microbatches, reply.outputs, strict=True):
                ends = np.cumsum([sizes[place] for place in places], dtype=int)
                outputs |= zip(places, np.split(values, ends), strict=False)
        return [outputs[place] for place in range(len(sizes))]

    def logprobs(self, groups: Sequence[Group], temperature: float = 1.0) -> list[Array]:
        return self.read(groups, HeadSpec(temperature=temperature))

    def sequence_logprobs(self, groups: Sequence[Group]) -> Array:
        return np.array([values.sum(dtype=np.float64) for values in self.logprobs(groups)])

    def states(self, groups: Sequence[Group]) -> TeacherStates:
        """Targets for a loss that reads the divergence from this model."""
        found = self._infer(groups, HeadSpec("hidden"), batch := next(_BATCH_NUMBERS))
        holders = {place: rank for rank, batches, _ in found for places in batches for place in places}
        return TeacherStates(holders, batch)

    @property
    def _role(self) -> str:
        return "teacher" if self.name in ("teacher", "reward") else "train"

    def _infer(
        self, groups: Sequence[Group], head_spec: HeadSpec, batch: int = 0
    ) -> Iterator[tuple[int, list[list[int]], Forwarded]]:
        """For each data-parallel rank: the worker that has its results, its microbatches' sequences, and the reply."""
        packed = self._pack(self._bundles(groups), training=False, whole_groups=False)
        replies = self._forward(packed, Forward(self.name, [], head_spec, batch=batch), NoTargets())
        for index, own in enumerate(packed):
            rank = self._last_stage(index)[0]
            yield rank, [_places(bundles) for bundles in own], replies[rank]

    def _bundles(self, groups: Sequence[Group]) -> list[Bundle]:
        if self.name != "policy":  # the sampler's routing is the policy's alone
            groups = [Group(group.prefix, [replace(b, experts=None) for b in group.branches]) for group in groups]
        return whole_bundles(groups)

    def _pack(self, bundles: list[Bundle], training: bool, whole_groups: bool) -> Packed:
        batch, layout = self.config.batch, self.config.layout_of(self._role)
        budget = None if training else self.config.inference_budget(self._role)
        limits = Limits(
            tokens=budget or batch.max_tokens_per_microbatch,
            sequences=None if budget else batch.micro_batch_size,
            ranks=layout.dp(self.config.pool(self._role).gpus),
            multiple=layout.pp,  # the interleaved schedule needs it, and fewer would leave stages idle
            whole_groups=whole_groups,
            costs=self.costs,
        )
        return pack(bundles, limits)

    def _last_stage(self, index: int) -> range:
        """The ranks that run the head for one data-parallel rank. Megatron orders ranks as tp, cp, dp, pp."""
        layout, gpus = self.config.layout_of(self._role), self.config.pool(self._role).gpus
        first = gpus - gpus // layout.pp + index * layout.tp * layout.cp
        return range(first, first + layout.tp * layout.cp)

    def _forward(self, packed: Packed, command: Forward[Any], targets: Any) -> list[Forwarded]:
        commands = [replace(command, microbatches=[_share(bundles, targets) for bundles in own]) for own in packed]
        width, workers = len(self._last_stage(0)), self.workers.of(self._role)
        calls = [(worker, commands[worker.rank // width % len(commands)]) for worker in workers]
        return self._call(calls, phase_of(command))

    def _call(self, calls: Sequence[tuple[Worker, Message]], phase: str) -> list[Any]:
        with self.workers.together():
            replies = [self.workers.send(worker, command) for worker, command in calls]
        return self.workers.wait(replies, phase, self.config.runtime.stall_timeout, "stall_timeout")


@dataclass
class Policy(Scorer):
    """A model that is trained: the policy, or the critic."""

    version: int = 0  # the steps taken
    training: bool = True  # off, `train_step` only measures: validation is the same recipe on other rows

    def train_step(self, groups: list[Group], loss: Loss, targets: Any = None, updates: int = 1) -> Metrics:
        """One step: `updates` optimizer updates on all the groups, at one learning rate.

        Its metrics are those before the first update, except that the clipped share is the last one's.
        """
        trained, flat = self._set_flat_aside(self._bundles(groups), loss, targets)
        packed = self._pack(trained, self.training, loss.whole_groups)
        measured = self._pack(flat, False, loss.whole_groups) if flat else []
        if isinstance(targets, TeacherStates):
            self._deliver(targets, groups, packed)
        if targets is None or isinstance(targets, TeacherStates):
            targets = NoTargets()
        tokens = sum(bundle.tokens for own in packed + measured for microbatch in own for bundle in microbatch)
        fed = tokens - len(branches(groups)) * (loss.head_spec.readout == "scored")
        step = self.version + 1 if self.training else None
        command = Forward(self.name, [], loss.head_spec, loss, loss.denominator(groups), step, fed)
        results = []
        for _ in range(updates):
            aside = self._forward(measured, replace(command, step=None), targets) if measured else []
            results.append(_metrics(self._forward(packed, command, targets) + aside, command))
        self.version += self.training
        last = {name: value for name, value in results[-1].items() if name == "clip_fraction"}
        return results[0] | last | {"tokens": scored_tokens(groups) if loss.head_spec.readout == "scored" else tokens}

    def _set_flat_aside(self, bundles: list[Bundle], loss: Loss, targets: Any) -> tuple[list[Bundle], list[Bundle]]:
        """Groups without a gradient, as when all advantages are 0, get only the forward pass that the metrics need."""
        if not self.training or self.config.model.moe_aux_loss_coeff:
            return bundles, []
        flat = {bundle.first for bundle in bundles if loss.has_zero_gradient(targets, bundle.places)}
        return [b for b in bundles if b.first not in flat], [b for b in bundles if b.first in flat]

    def _deliver(self, states: TeacherStates, groups: list[Group], packed: Packed) -> None:
        sizes = [int(branch.scored.sum()) for branch in branches(groups)]
        routes = collections.defaultdict(list)
        for index, own in enumerate(packed):
            for place, target in itertools.product(_places(list(itertools.chain(*own))), self._last_stage(index)):
                routes[states.holders[place], target].append(place)
        transfers = [Transfer(*ends, places, [sizes[place] for place in places]) for ends, places in routes.items()]
        command = Deliver(transfers, states.batch)
        self._call([(worker, command) for worker in self.workers.of("train", "teacher")], "teacher")
        states.delivered.set()


def _metrics(replies: list[Forwarded], command: Forward[Any]) -> Metrics:
    metrics = combine({name: Mean(*sums) for name, sums in reply.sums.items()} for reply in replies)
    for name, size in (("loss", command.denominator), ("aux_loss", 1)):
        if isinstance(mean := metrics.get(name), Mean):
            metrics[name] = Mean(mean.total, size)
    if command.step:
        metrics |= {"grad_norm": replies[0].grad_norm, "lr": replies[0].lr}
    return metrics


def _places(bundles: list[Bundle]) -> list[int]:
    return [place for bundle in bundles for place in bundle.places]


def _share(bundles: list[Bundle], targets: Any) -> MicrobatchInput:
    places = _places(bundles)
    arrays = {
        field.name: np.concatenate([np.atleast_1d(entries[place]) for place in places]).astype(np.float32)
        for field in dataclasses.fields(targets)
        if places and (entries := getattr(targets, field.name)) is not None
    }
    return MicrobatchInput([bundle.group for bundle in bundles], places, arrays)
