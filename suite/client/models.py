"""What a recipe can ask of a model. Results have an entry per sequence, in the order of the groups."""

import collections
import contextlib
import copy
import itertools
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from msgspec.structs import replace

from suite.batch.groups import Array, Group, branches, scored_tokens
from suite.batch.packing import GroupSlice, TokenCosts, whole_slices
from suite.client.ranks import ModelRanks, Packed, places_of
from suite.common.errors import RunError
from suite.common.metrics import Mean, Metrics, combine
from suite.config.config import Config
from suite.config.links import Member, teacher_link
from suite.losses.loss import HeadSpec, Loss, Targets
from suite.rpc.messages import Deliver, Forward, Forwarded, MixReference, Transfer
from suite.rpc.workers import Workers

_BATCH_NUMBERS = itertools.count()
_HOW_TO_LOAD = {
    "reference": "Base it on a recipe that has one, such as `dpo`, or `grpo` with `beta` above 0",
    "critic": "Set `based_on: ppo`",
    "teacher": "Set `teacher_model`, with `based_on: grpo` or `gkd`",
}


@dataclass(frozen=True)
class TeacherStates:
    """Stands for the teacher's last hidden states of a batch, which stay with the workers."""

    _holders: dict[int, tuple[str, Member]]  # for each sequence: its teacher, and the worker that has its states
    _batch: int
    _delivered: threading.Event = field(default_factory=threading.Event)


class FrozenModel:
    """A model that is run without gradients. The controller makes it."""

    def __init__(self, config: Config, workers: Workers, name: str, costs: TokenCosts | None = None) -> None:
        self.name = name
        self._ranks = ModelRanks(config, workers, config.role_of(name), costs or TokenCosts())
        self._loaded = config.algorithm.uses_reference if name == "reference" else name in config.models

    def logprobs(self, groups: Sequence[Group], *, temperature: float = 1.0) -> list[Array]:
        """The log-probability of each scored token."""
        return self.read(groups, HeadSpec(temperature=temperature))

    def entropies(self, groups: Sequence[Group], *, temperature: float = 1.0) -> list[Array]:
        """The entropy of the distribution that predicts each scored token."""
        return self.read(groups, HeadSpec(temperature=temperature, entropy=True))

    def sequence_logprobs(self, groups: Sequence[Group]) -> Array:
        """[sequences]: the sum of each one's `logprobs`."""
        return np.array([values.sum(dtype=np.float64) for values in self.logprobs(groups)])

    def values(self, groups: Sequence[Group]) -> list[Array]:
        """A critic's value before each scored token."""
        return self.read(groups, HeadSpec("values"))

    def embeddings(self, groups: Sequence[Group]) -> Array:
        """[sequences, hidden]: the unit hidden state at each one's last token."""
        return np.concatenate(self.read(groups, HeadSpec("embedding")))

    def states(self, groups: Sequence[Group]) -> TeacherStates:
        """The teacher's targets for one `train_step` on the same groups, with a loss that reads the divergence."""
        batch = next(_BATCH_NUMBERS)
        holders: dict[int, tuple[str, Member]] = {}
        for model, slices in self._shares(groups):
            for rank, microbatches, _ in model._infer(slices, HeadSpec("hidden"), batch):
                holders |= dict.fromkeys(places_of(*microbatches), (model.name, (model._ranks.pool, rank)))
        return TeacherStates(holders, batch)

    def read(self, groups: Sequence[Group], head_spec: HeadSpec) -> list[Array]:
        """Any output of the head, such as the one that a loss gets: `read(groups, loss.head_spec)`."""
        sizes = [int(branch.scored.sum()) if head_spec.readout == "scored" else 1 for branch in branches(groups)]
        outputs: dict[int, Array] = {}
        passes = (model._infer(slices, head_spec) for model, slices in self._shares(groups))
        for _, microbatches, reply in itertools.chain(*passes):
            for places, values in zip(map(places_of, microbatches), reply.outputs, strict=True):
                ends = np.cumsum([sizes[place] for place in places], dtype=int)
                outputs |= zip(places, np.split(values, ends), strict=False)
        return [outputs[place] for place in range(len(sizes))]

    def _shares(self, groups: Sequence[Group]) -> list[tuple["FrozenModel", list[GroupSlice]]]:
        """Which model reads which of them."""
        return [(self, self._slices(groups))]

    def _infer(
        self, slices: list[GroupSlice], head_spec: HeadSpec, batch: int = 0
    ) -> Iterator[tuple[int, list[list[GroupSlice]], Forwarded]]:
        """For each data-parallel rank: the worker that has its results, its microbatches, and the reply."""
        dropout_step = self._dropout_step(head_spec)
        packed = self._ranks.pack(slices, training=bool(dropout_step))
        command: Forward[Any] = Forward(self.name, [], head_spec, dropout_step=dropout_step, batch=batch)
        replies = self._ranks.forward(packed, command, {})
        for dp_rank, microbatches in enumerate(packed):
            rank = self._ranks.last_stage(dp_rank)[0]
            yield rank, microbatches, replies[rank]

    def _dropout_step(self, head_spec: HeadSpec) -> int | None:
        return None

    def _slices(self, groups: Sequence[Group]) -> list[GroupSlice]:
        if not self._loaded:
            raise RunError(
                f"the recipe uses `run.{self.name}`, which this run does not load. {_HOW_TO_LOAD[self.name]}."
            )
        return whole_slices(groups if self.name == "policy" else list(map(_without_routing, groups)))


class Teachers(FrozenModel):
    """Several teachers as one. Each group goes to the one that it names, or else to the first."""

    def __init__(self, models: list[FrozenModel]) -> None:
        self.name = "teacher"
        self._models = {model.name: model for model in models}

    def _shares(self, groups: Sequence[Group]) -> list[tuple[FrozenModel, list[GroupSlice]]]:
        shares = collections.defaultdict(list)
        for each in whole_slices(list(map(_without_routing, groups))):
            shares[self._models[each.group.teacher or next(iter(self._models))]].append(each)
        return list(shares.items())


class Policy(FrozenModel):
    """A model that is trained: the policy, or the critic."""

    def __init__(
        self, config: Config, workers: Workers, name: str, costs: TokenCosts | None = None, version: int = 0
    ) -> None:
        super().__init__(config, workers, name, costs)
        self.version = version  # the steps taken
        self.training = True  # in validation it is False, and `train_step` only measures
        self._has_aux_loss = bool(config.model.moe_aux_loss_coeff)
        self._has_dropout = config.lora.enabled and config.lora.lora_dropout > 0
        self._reference_sync = config.algorithm.reference_sync if name == "policy" else None
        self._teacher_link = teacher_link(config)
        self._open_step: int | None = None  # all of a recipe's `train_step`s before it yields belong to one step

    @property
    def step(self) -> int:
        """The one being taken, from 1. In validation, the last that was taken."""
        return (self._open_step or self.version + 1) if self.training else self.version

    def train_step(
        self,
        groups: list[Group],
        loss: Loss,
        targets: Targets | Mapping[str, Any] | TeacherStates | None = None,
        *,
        updates: int = 1,
    ) -> Metrics:
        """Take one step: `updates` optimizer updates on all the groups, at one learning rate.

        Returns the loss's own metrics, `loss`, `tokens`, `grad_norm` and `lr`. They are those of the first update,
        except that `clip_fraction` is the last one's. Without groups, nothing happens.
        """
        if not groups:
            return {}
        entries = _entries(targets, groups, loss.head_spec)
        with_gradient, without_gradient = self._split_by_gradient(self._slices(groups), loss, targets)
        teachers = (
            {place: name for place, (name, _) in targets._holders.items()} if isinstance(targets, TeacherStates) else {}
        )
        trained = self._ranks.pack(
            with_gradient, training=self.training, whole_groups=loss.whole_groups, kinds=teachers
        )
        measured: Packed = []
        if without_gradient:
            measured = self._ranks.pack(without_gradient, training=False, whole_groups=loss.whole_groups)
        if isinstance(targets, TeacherStates):
            self._deliver(targets, groups, trained)

        tokens = sum(each.tokens for own in trained + measured for microbatch in own for each in microbatch)
        per_token = loss.head_spec.readout == "scored"  # a sequence's last token is then only a target
        command = Forward(
            model=self.name,
            microbatches=[],
            head_spec=loss.head_spec,
            loss=loss.at(self.step),
            denominator=loss.denominator(groups),
            step=self.step if self.training else None,
            step_tokens=tokens - len(branches(groups)) if per_token else tokens,
        )
        results = []
        for _ in range(updates):
            replies = self._ranks.forward(measured, replace(command, step=None), entries) if measured else []
            replies = self._ranks.forward(trained, command, entries, teachers) + replies
            results.append(_metrics(replies, command))
        self.version = command.step or self.version

        metrics = results[0] | {"tokens": scored_tokens(groups) if per_token else tokens}
        if "clip_fraction" in metrics:
            metrics["clip_fraction"] = results[-1]["clip_fraction"]
        return metrics

    @contextlib.contextmanager
    def _one_step(self) -> Iterator[None]:
        """The step counts even if the recipe has trained on nothing."""
        step = self._open_step = self.version + 1
        try:
            yield
        finally:
            self._open_step = None
        self.version = step
        if (sync := self._reference_sync) and step % sync.steps == 0:
            self._ranks.call(
                [(each, MixReference(sync.share)) for each in self._ranks.workers.of("train")], "reference"
            )

    def _dropout_step(self, head_spec: HeadSpec) -> int | None:
        """A loss over embeddings is replayed by `train_step`, which must meet the same microbatches and masks."""
        return self.step if self.training and self._has_dropout and head_spec.kind == "embedding" else None

    def _measuring(self) -> Self:
        """A copy for validation. Batches that are under way for training still see the original."""
        other = copy.copy(self)
        other.training = False
        return other

    def _split_by_gradient(
        self, slices: list[GroupSlice], loss: Loss, targets: Any
    ) -> tuple[list[GroupSlice], list[GroupSlice]]:
        """Groups without a gradient, as when all advantages are 0, get only the forward pass that the metrics need."""
        may_skip = self.training and not self._has_aux_loss
        with_gradient: list[GroupSlice] = []
        without_gradient: list[GroupSlice] = []
        for each in slices:
            skipped = may_skip and loss.has_zero_gradient(targets, each.places)
            (without_gradient if skipped else with_gradient).append(each)
        return with_gradient, without_gradient

    def _deliver(self, states: TeacherStates, groups: list[Group], packed: Packed) -> None:
        """Send each sequence's states from the teacher rank that has them to the first rank that trains on it."""
        sizes = [int(branch.scored.sum()) for branch in branches(groups)]
        transfers = []
        for dp_rank, microbatches in enumerate(packed):
            target = self._teacher_link.index(("train", self._ranks.last_stage(dp_rank)[0]))
            for place in places_of(*microbatches):
                teacher, holder = states._holders[place]
                transfers.append(Transfer(self._teacher_link.index(holder), target, teacher, place, sizes[place]))
        command = Deliver(transfers, states._batch)
        self._ranks.call([(worker, command) for worker in self._ranks.workers.on_megatron()], "teacher")
        states._delivered.set()


def _without_routing(group: Group) -> Group:
    """The sampler's routing is the policy's alone."""
    return replace(group, experts=None, branches=[replace(branch, experts=None) for branch in group.branches])


def _entries(
    targets: Targets | Mapping[str, Any] | TeacherStates | None, groups: list[Group], head_spec: HeadSpec
) -> Mapping[str, Any]:
    """Each target's entries. One that does not fit would pair a value with another token's, and raise no error."""
    given = targets.given() if isinstance(targets, Targets) else targets if isinstance(targets, Mapping) else {}
    sizes = [int(branch.scored.sum()) for branch in branches(groups)]
    for name, entries in given.items():
        if len(entries) != len(sizes):
            problem = f"the target `{name}` has {len(entries)} entries for {len(sizes)} sequences"
            raise RunError(f"{problem}. Give one for each sequence, in the order of the groups.")
        shapes = list(map(np.shape, entries))
        if head_spec.readout == "scored" and any(shapes) and [shape[:1] for shape in shapes] != [(n,) for n in sizes]:
            raise RunError(f"the target `{name}` must have a number per sequence, or an array over its scored tokens.")
    return given


def _metrics(replies: list[Forwarded], command: Forward[Any]) -> Metrics:
    metrics = combine({name: Mean(*sums) for name, sums in reply.sums.items()} for reply in replies)
    for name, size in (("loss", command.denominator), ("aux_loss", 1)):
        if isinstance(mean := metrics.get(name), Mean):
            metrics[name] = Mean(mean.total, size)
    if command.step:
        metrics |= {"grad_norm": replies[0].grad_norm, "lr": replies[0].lr}
    return metrics
