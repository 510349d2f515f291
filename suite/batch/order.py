"""Which rows each step trains on. It depends on the step alone, never on the layout or on earlier calls."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from suite.batch.groups import Array


@dataclass(frozen=True)
class RowOrder:
    """Epochs follow each other without a gap, so only a run's last step can be short of rows."""

    rows: int
    rows_per_step: int
    train_iters: int | None = None
    epochs: float | None = None  # one, if neither limit is given
    seed: int | None = None  # None keeps file order
    done: int = 0  # the steps that a resumed run has taken
    rows_done: int = 0  # and their rows
    overtaken: tuple[int, ...] = ()  # the places of rows that those steps passed over. They come first.
    block: int = 1  # steps whose rows are taken at once
    repeats: int = 1  # how often such a block trains. Only its first round of steps has rows of its own.

    @property
    def total_rows(self) -> int:
        by_steps = self.rows_before((self.train_iters or 2**62) + 1)
        if self.train_iters and not self.epochs:
            return by_steps
        return min(by_steps, max(1, round((self.epochs or 1) * self.rows)))

    @property
    def steps(self) -> int:
        with_rows = -(-(self.total_rows - self.rows_done) // self.rows_per_step)
        return min(self.done + with_rows * self.repeats, self.train_iters or 2**62)

    def rows_before(self, step: int) -> int:
        blocks, rest = divmod(step - 1 - self.done, self.block * self.repeats)
        return self.rows_done + (blocks * self.block + min(rest, self.block)) * self.rows_per_step

    def indices(self, step: int) -> list[int]:
        """The rows of a step, counted from 1."""
        counts = range(self.rows_before(step), min(self.rows_before(step + 1), self.total_rows))
        places = [self._place(count - self.rows_done) for count in counts]
        if self.seed is None:
            return [place % self.rows for place in places]
        return [int(_shuffle(self.rows, self.seed, place // self.rows)[place % self.rows]) for place in places]

    def overtaken_after(self, rows: int, waiting: Sequence[int]) -> tuple[int, ...]:
        """For a checkpoint after `rows` in all. `waiting` were passed over, and count from this run's first row."""
        drawn = rows - self.rows_done + len(waiting)
        return (*map(self._place, waiting), *self.overtaken[drawn:])

    def _place(self, number: int) -> int:
        return self.overtaken[number] if number < len(self.overtaken) else self.rows_done + number

    def ends_epoch(self, step: int) -> bool:
        return self.rows_before(step + 1) // self.rows > self.rows_before(step) // self.rows


@functools.lru_cache(maxsize=2)
def _shuffle(rows: int, seed: int, epoch: int) -> Array:
    # RandomState's stream is fixed across NumPy versions, so an upgrade does not reorder a resumed run.
    return np.random.RandomState([seed, epoch]).permutation(rows)
