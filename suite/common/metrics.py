"""Metrics travel as sum and count, so that means are exact across microbatches, ranks and batches."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike


class Mean(NamedTuple):
    total: float
    size: float

    @classmethod
    def of(cls, values: ArrayLike) -> "Mean":
        """NaN marks a missing value."""
        array = np.asarray(values, np.float64)
        return cls(float(np.nansum(array)), int((~np.isnan(array)).sum()))


Metrics = dict[str, Mean | float]


def combine(parts: Iterable[Metrics]) -> Metrics:
    """Means are pooled and plain numbers added."""
    combined: Metrics = {}
    for name, value in (item for part in parts for item in part.items()):
        before = combined.get(name)
        if isinstance(value, Mean) and isinstance(before, Mean):
            value = Mean(before.total + value.total, before.size + value.size)
        elif not isinstance(value, Mean) and not isinstance(before, Mean | None):
            value += before
        combined[name] = value
    return combined


def numbers(metrics: Metrics) -> dict[str, float | None]:
    """None stands for a mean of nothing and for what is not finite, which JSON cannot hold."""
    values = {
        name: (value.total / value.size if value.size else np.nan) if isinstance(value, Mean) else value
        for name, value in metrics.items()
    }
    return {name: value if np.isfinite(value) else None for name, value in values.items()}
