"""Which rows `#N` samples, and which ones `split_dataset_ratio` holds out."""

import numpy as np

from suite.batch.groups import Array
from suite.config.data import DataSettings


def held_out(rows: int, settings: DataSettings) -> int:
    """How many of a source's rows go to validation: at least one, and never all."""
    if settings.val_dataset or not settings.split_dataset_ratio or rows < 2:
        return 0
    return min(max(int(rows * settings.split_dataset_ratio + 1e-9), 1), rows - 1)


def choose(count: int, rows: int, seed: int | None) -> Array:
    """A mask of `count` among `rows`: random ones, or the first ones without a seed."""
    mask = np.arange(rows) < count
    if seed is not None:
        # Unlike Generator, RandomState promises the same stream in every version of numpy.
        np.random.RandomState(seed % 2**32).shuffle(mask)
    return mask


def repeat(indices: Array, count: int, seed: int | None) -> Array:
    """Whole passes over `indices`, then a sample of them, `count` in all."""
    passes, rest = divmod(count, len(indices))
    return np.concatenate([np.tile(indices, passes), indices[choose(rest, len(indices), seed)]])
