"""The reward that both sides of the benchmark use."""

from typing import Any


def never_constant(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """It differs within every group, so that no trainer can skip work on zero advantages."""
    return [sum(ids) % 997 / 997 for ids in completion_ids]
