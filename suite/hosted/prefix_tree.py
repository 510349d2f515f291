"""The segments of a packed row as a tree, for the blocks that carry something from a prefix into its branches."""

import functools
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from suite.batch.groups import Array
from suite.batch.microbatch import Microbatch
from suite.device import delta_rule
from suite.device.device import Device
from suite.device.kernels import copy_rows


@dataclass(frozen=True)
class _Level:
    """The segments that have equally many segments before them."""

    runs: delta_rule.Runs
    parents: Tensor | None  # among the level before


class PrefixTree:
    def __init__(self, batch: Microbatch, device: Device) -> None:
        self._device = device
        self._lengths = np.diff(batch.query_bounds)
        places = np.arange(len(batch.tokens)) if batch.key_index is None else batch.key_index
        self._histories = np.split(places, batch.key_bounds[1:-1])  # of each segment: its prefix, then itself
        self._segment_at = np.repeat(np.arange(len(self._lengths)), self._lengths)
        self._padded_rows: dict[int, tuple[Tensor, Tensor]] = {}

    def longest_sequences(self) -> Array:
        """For each token, the length of the longest sequence in its tree."""
        roots = self._segment_at[[history[0] for history in self._histories]]
        longest = np.zeros(len(roots), np.int64)
        np.maximum.at(longest, roots, [len(history) for history in self._histories])
        return longest[roots][self._segment_at]

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """One convolution over a longer row, in which each segment follows the last tokens of its prefix, or zeros."""
        sources, outputs = self._padded_row(reach=weight.size(1) - 1)
        padded = copy_rows(F.pad(x, (0, 0, 1, 0)), sources)
        out = F.conv1d(padded.T[None].to(weight.dtype), weight[:, None], bias, groups=len(weight))
        return out.squeeze(0).T.index_select(0, outputs).to(x.dtype)

    def last_inputs(self, x: Tensor, count: int) -> Tensor:
        """[segments, count, channels]: the end of each segment's history, after zeros if that is shorter."""
        sources = np.stack([_last(history, count) for history in self._histories])
        return F.pad(x, (0, 0, 1, 0))[self._device.put(sources)]

    def _padded_row(self, reach: int) -> tuple[Tensor, Tensor]:
        if reach not in self._padded_rows:
            parts = [_last(history, own + reach) for history, own in zip(self._histories, self._lengths, strict=True)]
            outputs = np.arange(len(self._segment_at)) + reach * self._segment_at
            self._padded_rows[reach] = self._device.put(np.concatenate(parts)), self._device.put(outputs)
        return self._padded_rows[reach]

    def scan(self, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The delta rule, in one call for each depth. `last_states` reads the second result."""
        if len(self._levels) == 1:
            out, states = delta_rule.scan(q, k, v, decay, beta, None, self._levels[0].runs)
            return out, [states]
        by_depth, back = self._token_order
        sizes = [sum(level.runs.lengths) for level in self._levels]
        inputs = [x.index_select(0, by_depth).split(sizes) for x in (q, k, v, decay, beta)]
        outs: list[Tensor] = []
        ends: list[Tensor] = []
        for level, q, k, v, decay, beta in zip(self._levels, *inputs, strict=True):
            starts = None if level.parents is None else copy_rows(ends[-1], level.parents)
            out, states = delta_rule.scan(q, k, v, decay, beta, starts, level.runs)
            outs.append(out)
            ends.append(states)
        return torch.cat(outs).index_select(0, back), ends

    def last_states(self, by_depth: list[Tensor]) -> Tensor:
        """[segments, heads, key dim, value dim]: the state after each segment."""
        return torch.cat(by_depth)[self._device.put(self._depths.argsort(kind="stable").argsort())]

    @functools.cached_property
    def _parents(self) -> Array:
        """The segment that each one continues, or -1."""
        pairs = zip(self._histories, self._lengths, strict=True)
        return np.array([self._segment_at[history[-own - 1]] if len(history) > own else -1 for history, own in pairs])

    @functools.cached_property
    def _depths(self) -> Array:
        depths = np.zeros(len(self._lengths), np.int64)
        for segment in np.flatnonzero(self._parents >= 0):
            depths[segment] = depths[self._parents[segment]] + 1
        return depths

    @functools.cached_property
    def _levels(self) -> list[_Level]:
        levels = []
        for depth in range(self._depths.max() + 1):
            members = self._depths == depth
            parents = np.searchsorted(np.flatnonzero(self._depths == depth - 1), self._parents[members])
            runs = delta_rule.Runs.of(self._lengths[members].tolist(), self._device)
            levels.append(_Level(runs, self._device.put(parents) if depth else None))
        return levels

    @functools.cached_property
    def _token_order(self) -> tuple[Tensor, Tensor]:
        """The tokens by depth, and the way back."""
        order = self._depths[self._segment_at].argsort(kind="stable")
        return self._device.put(order), self._device.put(order.argsort())


def _last(history: Array, count: int) -> Array:
    """Places in a row that has one token of zeros put before it."""
    return np.pad(history + 1, (count, 0))[len(history) :]
