"""Prompts as one pass of a network takes them."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from suite.batch.groups import Array, Branch, Group, Image
from suite.batch.microbatch import Microbatch, lay_out
from suite.config.sampler_sizes import PREFILL_TOKENS
from suite.device.device import Device
from suite.device.kernels import Segments
from suite.rollout.kv_cache import Cache, CacheWriter, History
from suite.rollout.schedule import Cohort
from suite.rpc.messages import Request

_UNSCORED = np.zeros(0, bool)


def shown_images(requests: Sequence[Request]) -> Iterator[Image]:
    return (image for request in requests for image in request.images if image.mark in request.prompt)


def lay_out_prompts(requests: Sequence[Request]) -> Microbatch:
    return lay_out([_group(each, 0, [each.prompt[:0]]) for each in requests], "last")


class Prompts:
    """Each prompt is followed by the tokens that its samples already have. Either all have a history, or none."""

    def __init__(self, cohorts: list[Cohort], histories: list[History]) -> None:
        self.cohorts, self.histories = cohorts, histories
        self._known = np.array([each.length for each in histories] or [0] * len(cohorts))
        self._lengths = np.array([len(cohort.request.prompt) for cohort in cohorts])
        self._samples = np.array([len(cohort.samples) for cohort in cohorts])
        self._drawn = np.concatenate([cohort.lengths for cohort in cohorts])

        pairs = zip(cohorts, self._known, strict=True)
        self.batch = lay_out([_group(cohort.request, known, cohort.drawn) for cohort, known in pairs], "last")
        self.sizes = self._lengths - self._known + [cohort.lengths.sum() for cohort in cohorts]  # in the batch
        self.longest = self._lengths + [cohort.request.max_tokens for cohort in cohorts]  # that a sequence may reach
        self.reads, self.row_reads = np.unique(self.batch.reads, return_inverse=True)
        self.row_segments = np.searchsorted(self.batch.query_bounds, self.batch.reads, side="right") - 1

    @property
    def positions(self) -> Array:
        if not self.histories:
            return self.batch.positions
        return self.batch.positions + np.repeat([each.length + each.shift for each in self.histories], self.sizes)

    def claim(self, cache: Cache) -> CacheWriter:
        """Give each sample a row. The result stores what `with_histories` gives."""
        return cache.add(self._lengths, self._samples, self.longest, self._shifts, self._drawn)

    def segments(self, device: Device) -> Segments:
        """For attention to what `with_histories` gives."""
        if not self.histories:
            return Segments.of(self.batch, device)
        return Segments.of(replace(self.batch, key_bounds=np.cumsum([0, *self._lengths], dtype=np.int32)), device)

    def with_histories(self, layer: int, *new: Tensor) -> Sequence[Tensor]:
        """The batch's keys and values, with each prompt's earlier ones before its own."""
        if not self.histories:
            return new
        whole = []
        for number, tensor in enumerate(new):
            pairs = zip(self.histories, tensor.split(self.sizes.tolist()), strict=True)
            whole.append(torch.cat([part for history, own in pairs for part in (history.layers[layer][number], own)]))
        return whole

    def of_prompts(self, values: Array) -> list[Array]:
        """From a value for each of the batch's tokens, those of each prompt."""
        starts = self.sizes.cumsum() - self.sizes
        return [values[start : start + size] for start, size in zip(starts, self._lengths - self._known, strict=True)]

    @cached_property
    def _shifts(self) -> Array | int:
        """Under M-RoPE an image takes fewer positions than tokens: what each completion's positions gain by that."""
        if self.histories:
            return np.repeat([each.shift for each in self.histories], self._samples)
        images = self.batch.images
        if images is None or images.positions is None:
            return 0
        return images.positions[:, self.batch.reads].max(0) - self.batch.positions[self.batch.reads]


def in_passes(histories: Mapping[Cohort, History | None]) -> Iterator[Prompts]:
    """As many prompts at a time as one pass takes, and at least one."""
    for continued in (False, True):
        passes: list[list[Cohort]] = []
        tokens = PREFILL_TOKENS
        for cohort in (cohort for cohort, history in histories.items() if bool(history) == continued):
            size = len(cohort.request.prompt) + cohort.lengths.sum()
            if tokens + size > PREFILL_TOKENS:
                passes.append([])
                tokens = 0
            passes[-1].append(cohort)
            tokens += size
        for cohorts in passes:
            yield Prompts(cohorts, [history for cohort in cohorts if (history := histories[cohort])])


def _group(request: Request, known: int, drawn: list[Array]) -> Group:
    return Group(request.prompt[known:], [Branch(tokens, _UNSCORED) for tokens in drawn], images=request.images)
