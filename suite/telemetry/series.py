"""Curves of bounded length from files of any length."""

import collections
import math
import re
from collections.abc import Collection, Iterable
from statistics import fmean
from typing import NamedTuple

from suite.common.json_log import LogRow

Points = list[tuple[float, float]]

_MOST_POINTS = 400
_SLOTS = 60
_NO_CURVES = ("step", "best_metric")
_NO_SETS = ("rewards", "tasks", "method")


class Metric(NamedTuple):
    """The parts of a logged name, such as eval_aime/tasks/algebra/pass@4."""

    name: str
    split: str  # training, validation, or the name of a validation set
    task: str | None


def by_name(rows: Iterable[LogRow]) -> dict[str, Points]:
    """Every logged number, over the steps."""
    found: dict[str, Points] = collections.defaultdict(list)
    for row in rows:
        for key, value in row.items():
            if key not in _NO_CURVES and isinstance(value, int | float):
                found[key].append((row["step"], value))
    return dict(found)


def parse(key: str, logged: Collection[str]) -> Metric:
    """A set's metric is told from one with a slash in its name by the pooled one that is logged beside it."""
    name = key.removeprefix("eval_")
    split = "training" if name == key else "validation"
    first, _, rest = name.partition("/")
    if split == "validation" and first not in _NO_SETS and f"eval_{rest}" in logged:
        split, name = first, rest
    if of_task := re.fullmatch(r"tasks/(.+?)/((?:rewards|method)/.+|[^/]+)", name):
        return Metric(of_task[2], split, task=of_task[1])
    return Metric(name, split, task=None)


def thinned(points: Points) -> Points:
    """In a long curve, each point is the mean of some neighbours."""
    size = math.ceil(len(points) / _MOST_POINTS)
    parts = (points[start : start + size] for start in range(0, len(points), size))
    return [(fmean(x for x, _ in part), fmean(y for _, y in part)) for part in parts]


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
