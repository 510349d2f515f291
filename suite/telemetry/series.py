"""Curves of bounded length from files of any length."""

import collections
import math
from collections.abc import Iterable
from statistics import fmean

from suite.common.json_log import LogRow

Points = list[tuple[float, float]]

_MOST_POINTS = 400
_SLOTS = 60


def thinned(points: Points) -> Points:
    """In a long curve, each point is the mean of some neighbours."""
    size = math.ceil(len(points) / _MOST_POINTS)
    parts = (points[start : start + size] for start in range(0, len(points), size))
    return [(fmean(x for x, _ in part), fmean(y for _, y in part)) for part in parts]


def by_step(rows: Iterable[LogRow], names: Iterable[str]) -> dict[str, dict[str, Points]]:
    """For each metric that is ever other than 0, its curve in training and in validation."""
    keys = {
        prefix + name: (name, label) for name in names for prefix, label in (("", "training"), ("eval_", "validation"))
    }
    found: dict[str, Points] = collections.defaultdict(list)
    for row in rows:
        for key in keys.keys() & row.keys():
            if isinstance(value := row[key], int | float):
                found[key].append((row["step"], value))
    curves: dict[str, dict[str, Points]] = {}
    for key, (name, label) in keys.items():
        if key in found:
            curves.setdefault(name, {})[label] = thinned(found[key])
    return {name: lines for name, lines in curves.items() if any(y for points in lines.values() for _, y in points)}


def by_role(samples: list[LogRow], name: str) -> dict[str, Points]:
    """The mean over a pool's ranks, in equal slots of the run's time."""
    samples = [sample for sample in samples if name in sample]
    slot = max((sample["elapsed"] for sample in samples), default=0) / (_SLOTS - 1e-6) or 1
    slots: dict[str, dict[float, list[LogRow]]] = {}
    for sample in samples:
        slots.setdefault(sample["role"], {}).setdefault(sample["elapsed"] // slot, []).append(sample)
    return {
        role: sorted((fmean(row["elapsed"] for row in rows), fmean(row[name] for row in rows)) for rows in own.values())
        for role, own in slots.items()
    }
