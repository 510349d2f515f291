"""Which rows each step trains on. It depends on the step alone, never on the layout or on earlier calls."""

import functools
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
    short: int = 0  # rows that earlier steps lacked, where a finished run is being extended

    @property
    def total_rows(self) -> int:
        by_steps = self.rows_before((self.train_iters or 2**62) + 1)
        if self.train_iters and not self.epochs:
            return by_steps
        return min(by_steps, max(1, round((self.epochs or 1) * self.rows)))

    @property
    def steps(self) -> int:
        return -(-(self.total_rows + self.short) // self.rows_per_step)

    def rows_before(self, step: int) -> int:
        return (step - 1) * self.rows_per_step - self.short

    def indices(self, step: int) -> list[int]:
        """The rows of a step, counted from 1."""
        places = range(self.rows_before(step), min(self.rows_before(step + 1), self.total_rows))
        if self.seed is None:
            return [place % self.rows for place in places]
        return [int(_shuffle(self.rows, self.seed, place // self.rows)[place % self.rows]) for place in places]

    def ends_epoch(self, step: int) -> bool:
        return self.rows_before(step + 1) // self.rows > self.rows_before(step) // self.rows


@functools.lru_cache(maxsize=2)
def _shuffle(rows: int, seed: int, epoch: int) -> Array:
    # RandomState's stream is fixed across NumPy versions, so an upgrade does not reorder a resumed run.
    return np.random.RandomState([seed, epoch]).permutation(rows)
