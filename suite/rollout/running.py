"""What the running completions have sampled so far."""

from collections.abc import Sequence

import numpy as np

from suite.batch.groups import Array
from suite.rpc.messages import Completion


class RunningCompletions:
    """A completion keeps one line of each array while it runs. Rows are the running ones, in the cache's order."""

    def __init__(self, stop_tokens: Sequence[int], routing: tuple[int, int] | None) -> None:
        """`routing` is the shape of the experts that one token uses, if they are kept."""
        self._stop_tokens = list(stop_tokens)
        self._lines, self.lengths, self.limits = (np.zeros(0, np.int64) for _ in range(3))  # by row
        self.temperatures: Array = np.zeros(0)  # by row
        self._uniforms: Array = np.zeros((0, 0), np.float64)
        self._tokens: Array = np.zeros((0, 0), np.int32)
        self._logprobs: Array = np.zeros((0, 0), np.float32)
        self._experts: Array | None = np.zeros((0, 0, *routing), np.int16) if routing else None

    def __len__(self) -> int:
        return len(self._lines)

    def add(
        self, seeds: list[list[int]], limits: list[int], temperatures: list[float], drawn: list[Completion]
    ) -> None:
        """A sample's random numbers depend on its seed alone, never on its batch, its replica or its pauses."""
        self._fit(len(self) + len(seeds), max(limits))
        lines = np.setdiff1d(np.arange(len(self._tokens)), self._lines)[: len(seeds)]
        for line, seed, limit, begun in zip(lines, seeds, limits, drawn, strict=True):
            self._uniforms[line, :limit] = np.random.RandomState(seed).rand(limit)
            self._tokens[line, : len(begun.tokens)] = begun.tokens
            self._logprobs[line, : len(begun.tokens)] = begun.logprobs
            if self._experts is not None and begun.experts is not None:
                self._experts[line, : len(begun.experts)] = begun.experts
        self._lines, self.limits = np.append(self._lines, lines), np.append(self.limits, limits)
        self.lengths = np.append(self.lengths, [len(begun.tokens) for begun in drawn])
        self.temperatures = np.append(self.temperatures, temperatures)

    def tokens(self, row: int) -> Array:
        return self._tokens[self._lines[row], : self.lengths[row]].copy()

    def last_tokens(self) -> Array:
        return self._tokens[self._lines, self.lengths - 1].astype(np.int64)

    def next_uniforms(self) -> Array:
        return self._uniforms[self._lines, self.lengths]

    def note_experts(self, experts: Array) -> None:
        """Those that the last tokens of the last rows used."""
        assert self._experts is not None
        lines, lengths = self._lines[-len(experts) :], self.lengths[-len(experts) :]
        begun = lengths > 0
        self._experts[lines[begun], lengths[begun] - 1] = experts[begun]

    def append(self, tokens: Array, logprobs: Array) -> Array:
        """Mark the rows that these tokens finish."""
        self._tokens[self._lines, self.lengths], self._logprobs[self._lines, self.lengths] = tokens, logprobs
        self.lengths += 1
        return np.isin(tokens, self._stop_tokens) | (self.lengths == self.limits)

    def retire(self, finished: Array, paused: bool) -> list[Completion]:
        completions = [
            Completion(
                tokens=self._tokens[line, :length].copy(),
                logprobs=self._logprobs[line, :length].copy(),
                truncated=int(self._tokens[line, length - 1]) not in self._stop_tokens,
                experts=None if self._experts is None else self._experts[line, : length - 1].copy(),
                paused=paused,
            )
            for line, length in zip(self._lines[finished], self.lengths[finished], strict=True)
        ]
        self._lines, self.lengths, self.limits = (x[~finished] for x in (self._lines, self.lengths, self.limits))
        self.temperatures = self.temperatures[~finished]
        return completions

    def _fit(self, lines: int, width: int) -> None:
        height, widest = self._tokens.shape
        if lines <= height and width <= widest:
            return
        shape = height if lines <= height else max(lines, 2 * height), max(width, widest)

        def grown(old: Array) -> Array:
            new = np.zeros((*shape, *old.shape[2:]), old.dtype)
            new[:height, :widest] = old
            return new

        self._uniforms, self._tokens, self._logprobs = map(grown, (self._uniforms, self._tokens, self._logprobs))
        self._experts = None if self._experts is None else grown(self._experts)
