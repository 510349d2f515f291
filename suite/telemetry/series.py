"""Curves of bounded length from files of any length."""

import collections
from collections.abc import Iterable

from suite.common.json_log import LogRow

Points = list[tuple[float, float]]

_MOST_POINTS = 400
_SLOTS = 60


class Series:
    """Once it is full, each point is the mean of twice as many values."""

    def __init__(self) -> None:
        self._sums: list[list[float]] = []  # of x and y, and their number
        self._size = 1

    def add(self, x: float, y: float) -> None:
        if self._sums and (last := self._sums[-1])[2] < self._size:
            last[0] += x
            last[1] += y
            last[2] += 1
            return
        if len(self._sums) == _MOST_POINTS:
            pairs = zip(self._sums[::2], self._sums[1::2], strict=True)
            self._sums = [[one + other for one, other in zip(*pair, strict=True)] for pair in pairs]
            self._size *= 2
        self._sums.append([x, y, 1])

    @property
    def points(self) -> Points:
        return [(x / count, y / count) for x, y, count in self._sums]


def by_step(rows: Iterable[LogRow], names: Iterable[str]) -> dict[str, dict[str, Points]]:
    """For each metric that is ever other than 0, its curve in training and in validation."""
    keys = {
        prefix + name: (name, label) for name in names for prefix, label in (("", "training"), ("eval_", "validation"))
    }
    found: dict[str, Series] = collections.defaultdict(Series)
    for row in rows:
        for key in keys.keys() & row.keys():
            if isinstance(value := row[key], int | float):
                found[key].add(row["step"], value)
    curves: dict[str, dict[str, Points]] = {}
    for key, (name, label) in keys.items():
        if key in found:
            curves.setdefault(name, {})[label] = found[key].points
    return {name: lines for name, lines in curves.items() if any(y for points in lines.values() for _, y in points)}


def by_role(samples: list[LogRow], name: str) -> dict[str, Points]:
    """The mean over a pool's ranks, in equal slots of the run's time."""
    samples = [sample for sample in samples if name in sample]
    slot = max((sample["elapsed"] for sample in samples), default=0) / (_SLOTS - 1e-6) or 1
    slots: dict[str, dict[float, list[LogRow]]] = {}
    for sample in samples:
        slots.setdefault(sample["role"], {}).setdefault(sample["elapsed"] // slot, []).append(sample)
    return {
        role: sorted((_mean(rows, "elapsed"), _mean(rows, name)) for rows in own.values())
        for role, own in slots.items()
    }


def _mean(rows: list[LogRow], name: str) -> float:
    return sum(row[name] for row in rows) / len(rows)
