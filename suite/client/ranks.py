"""The ranks that hold a model: cutting a batch for them, and sending each its part."""

import collections
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from suite.batch.packing import GroupSlice, PackingLimits, TokenCosts, pack
from suite.config.config import Config
from suite.rpc.messages import Forward, Forwarded, Message, MicrobatchInput, phase_of
from suite.rpc.workers import Worker, Workers

Packed = list[list[list[GroupSlice]]]  # for each data-parallel rank, its microbatches


class ModelRanks:
    def __init__(self, config: Config, workers: Workers, role: str, costs: TokenCosts) -> None:
        self.workers = workers
        self._role = role
        self._layout = config.layout_of(role)
        self._width = self._layout.tp * self._layout.cp
        self._gpus = len(workers.of(role))
        self.pool = config.pool(role).name if self._gpus else role
        self._timeout = config.runtime.stall_timeout
        self._inference_budget = config.inference_budget(role)
        self._limits = PackingLimits(
            tokens=config.batch.max_tokens_per_microbatch,
            sequences=config.batch.micro_batch_size,
            ranks=self._layout.dp(self._gpus),
            multiple=self._layout.pp,  # the interleaved schedule needs it, and fewer would leave stages idle
            costs=costs,
        )

    def pack(
        self, slices: list[GroupSlice], *, training: bool, whole_groups: bool = False, kinds: Mapping[int, str] = {}
    ) -> Packed:
        """Sequences of different `kinds`, by their places, share no microbatch."""
        limits = dataclasses.replace(self._limits, whole_groups=whole_groups)
        if self._inference_budget and not training:
            limits = dataclasses.replace(limits, tokens=self._inference_budget, sequences=None)
        alike = collections.defaultdict(list)
        for each in slices:
            alike[kinds.get(each.first)].append(each)
        parts = [pack(each, limits) for each in list(alike.values()) or [slices]]
        return [list(itertools.chain(*own)) for own in zip(*parts, strict=True)]

    def last_stage(self, dp_rank: int) -> range:
        """The ranks that run the head for one data-parallel rank. Megatron orders ranks as tp, cp, dp, pp."""
        first = self._gpus - self._gpus // self._layout.pp + dp_rank * self._width
        return range(first, first + self._width)

    def forward(
        self, packed: Packed, command: Forward[Any], targets: Mapping[str, Any], teachers: Mapping[int, str] = {}
    ) -> list[Forwarded]:
        """Every rank's reply. A data-parallel replica's first rank gets its microbatches, and passes them on."""
        command = replace(command, relayed=len(packed) < self._gpus)
        unsent = {rank: [_input(slices, targets, teachers) for slices in own] for rank, own in enumerate(packed)}
        calls = [
            (each, replace(command, microbatches=unsent.pop(self._layout.dp_rank(each.rank, self._gpus), [])))
            for each in self.workers.of(self._role)
        ]
        return self.call(calls, phase_of(command))

    def call(self, calls: Sequence[tuple[Worker, Message]], phase: str) -> list[Any]:
        return self.workers.call_each(calls, phase, self._timeout, "stall_timeout")


def places_of(*microbatches: list[GroupSlice]) -> list[int]:
    """Where their sequences stand in the whole batch."""
    return [place for slices in microbatches for each in slices for place in each.places]


def _input(slices: list[GroupSlice], targets: Mapping[str, Any], teachers: Mapping[int, str]) -> MicrobatchInput:
    places = places_of(slices)
    arrays = {
        name: np.concatenate([np.atleast_1d(entries[place]) for place in places]).astype(np.float32)
        for name, entries in targets.items()
        if places
    }
    teacher = teachers.get(places[0] if places else 0, "teacher")  # an empty microbatch takes any
    return MicrobatchInput([each.group for each in slices], places, arrays, teacher)
